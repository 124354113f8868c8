"""An sshd in a sandbox, where the sandbox's user can `ssh cluster`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from clusters.sandbox import PRIVATE, USER, Sandbox, require, signal_each

_PORT = 2222


class Sshd:
    """Sessions get the sandbox's environment. The client's set-up is in the user's ~/.ssh."""

    host = "cluster"

    def __init__(self, sandbox: Sandbox, settings: str = "") -> None:
        require("sshd", "ssh", "ssh-keygen")
        self.sandbox, self._settings = sandbox, settings
        self.config = sandbox.home / ".ssh/config"
        self._configure()
        sandbox.start("sshd", "/usr/sbin/sshd", "-D", "-e", "-f", sandbox.root / "sshd_config")
        self._await()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Connections are refused, and open ones, a ControlMaster's too, are cut."""
        sessions = self._sessions()
        self.sandbox.stop("sshd")
        signal_each(sessions, signal.SIGKILL)
        try:
            yield
        finally:
            self.sandbox.start("sshd")
            self._await()

    def hang_up(self) -> None:
        """Cut every connection, so that the next command has to log in."""
        signal_each(self._sessions(), signal.SIGKILL)
        self.sandbox.admin(f"find {PRIVATE} -type s -exec rm -f {{}} + || true")

    def _sessions(self) -> list[psutil.Process]:
        # Below nsenter is the listener, and below that an sshd or two for each connection.
        _, *below = psutil.Process(self.sandbox.daemons["sshd"].pid).children(recursive=True)
        sessions = []
        for process in below:
            with suppress(psutil.NoSuchProcess):
                sessions += [process] if process.name().startswith("sshd") else []
        return sessions

    def _configure(self) -> None:
        root, ssh = self.sandbox.root, self.config.parent
        environment = " ".join(f'"{name}={value}"' for name, value in self.sandbox.env.items())
        (root / "sshd_config").write_text(f"""
            ListenAddress 127.0.0.1:{_PORT}
            HostKey {root}/host_key
            PidFile none
            StrictModes no
            UsePAM no
            AuthenticationMethods publickey
            Subsystem sftp internal-sftp
            SetEnv {environment}
            {self._settings}
        """)
        ssh.mkdir(mode=0o700)
        self.config.write_text(f"""
            Host {self.host}
            HostName 127.0.0.1
            Port {_PORT}
            IdentityFile {ssh}/key
            IdentitiesOnly yes
            IdentityAgent none
            BatchMode yes
            StrictHostKeyChecking yes
            KexAlgorithms curve25519-sha256
        """)
        self.sandbox.admin(f"""
            mkdir -m 755 /run/sshd
            ssh-keygen -q -t ed25519 -N '' -f host_key
            ssh-keygen -q -t ed25519 -N '' -f {ssh}/key
            cp {ssh}/key.pub {ssh}/authorized_keys
            echo "[127.0.0.1]:{_PORT} $(cat host_key.pub)" >{ssh}/known_hosts
            chown -R {USER}: {ssh}
        """)

    def _await(self) -> None:
        self.sandbox.await_daemon("sshd", lambda: self.sandbox.listens(_PORT))
