"""The agent's entry point. It starts a fork server first, which loads while the agent does."""

import sys

from runward._os import processes

_NEEDED = ("msgspec", "cloudpickle", "psutil")


def main(*arguments: str) -> None:
    """Run an agent. The arguments are a socket's descriptor, or a mailbox and this start's key.

    Queued job scripts call this function, so its name and arguments must not change.
    """
    if len(arguments) > 1:
        _check_installed()
    processes.become_subreaper()
    processes.allow_many_files()
    first_server = processes.start_fork_server()

    with processes.importing():
        from runward._agent.fork_servers import ForkServers
        from runward._agent.node import crash
        from runward._os.awake_loop import AwakeLoop

        if len(arguments) == 1:
            from runward._agent.socket_link import serve
        else:
            from runward._agent.mailbox_link import serve

    loop = AwakeLoop()
    loop.set_exception_handler(crash)
    serving = loop.create_task(serve(ForkServers(first_server), *arguments))
    serving.add_done_callback(lambda task: task.result())
    loop.run_forever()


def _check_installed() -> None:
    """Exit with advice if a package is missing. A job runs whichever Python the user named."""
    from importlib.util import find_spec

    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        sys.exit(
            f"runward: {sys.executable} lacks {', '.join(missing)}. "
            "Install runward there, or give the Cluster another 'python'"
        )
