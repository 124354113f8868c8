"""The agent's entry point."""

from runward._agent import processes


def main(fd: str, root: str, successor: str) -> None:
    processes.become_subreaper()
    processes.allow_many_files()
    first_server = processes.start_fork_server()  # It loads its modules while we load ours.

    from runward._agent.agent import serve

    serve(int(fd), root, successor, first_server)
