"""Grid Engine on one host: the queue `main` (8 slots, 1 h), the project `lab` and the PE `smp`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from clusters.sandbox import Sandbox
from support import eventually

_LIB = "/usr/lib/gridengine"
_SHARE = Path("/usr/share/gridengine")

_PROJECT = "name lab\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n"
_SMP = """\
pe_name smp
slots 8
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule $pe_slots
control_slaves FALSE
job_is_first_task TRUE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""


class GridEngine(Sandbox):
    programs = (f"{_LIB}/sge_qmaster", f"{_LIB}/sge_execd", "qsub")

    @contextmanager
    def controller_stopped(self) -> Iterator[None]:
        """Clients can't connect. Jobs run on, but afterwards none starts for half a minute."""
        self.stop("qmaster")
        try:
            yield
        finally:
            self.start("qmaster")
            self._await_qmaster()

    def cancel_all(self) -> None:
        def empty() -> bool:
            return not self.admin("qdel -u '*' >/dev/null || true; qstat -u '*'")

        eventually(empty, "the queue to empty")

    def _boot(self) -> None:
        self.env |= {
            "SGE_ROOT": str(self.root),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": "6444",
            "SGE_EXECD_PORT": "6445",
        }
        self._make_cell()
        self.start("qmaster", "env", "SGE_ND=1", f"{_LIB}/sge_qmaster")
        self._await_qmaster()
        self._make_queue()
        self.start("execd", "env", "SGE_ND=1", f"{_LIB}/sge_execd")
        self.await_daemon("execd", lambda: not self.run("qselect", "-qs", "u").stdout)

    def _make_cell(self) -> None:
        def default(name: str) -> str:
            text = (_SHARE / f"default-{name}").read_text()
            return text.replace("/var/spool/gridengine", str(self.root))

        self.admin("""
            mkdir -p default/common spooldb qmaster/job_scripts execd
            for part in bin lib util utilbin; do ln -s /var/lib/gridengine/$part .; done
            echo localhost >default/common/act_qmaster
        """)
        self._write("default/common/bootstrap", default("bootstrap"), admin_user="none")
        self._write(
            "configuration",
            default("configuration"),
            mailer="/bin/true",
            min_uid="0",
            min_gid="0",
            load_report_time="00:00:02",
            reporting_params="accounting=true reporting=false flush_time=00:00:01",
        )
        self.admin(f"""
            {_LIB}/spoolinit berkeleydb libspoolb {self.root}/spooldb init
            {_LIB}/spooldefaults configuration configuration
            {_LIB}/spooldefaults complexes {_SHARE}/util/resources/centry
            {_LIB}/spooldefaults usersets {_SHARE}/util/resources/usersets
            {_LIB}/spooldefaults managers root
        """)

    def _make_queue(self) -> None:
        self._write(
            "scheduler",
            self.admin("qconf -ssconf"),
            schedule_interval="0:0:1",
            flush_submit_sec="1",
            flush_finish_sec="1",
        )
        self._write(
            "queue",
            self.admin("qconf -sq"),
            qname="main",
            hostlist="localhost",
            slots="8",
            pe_list="smp",
            load_thresholds="NONE",
            h_rt="1:00:00",
        )
        self._write("project", _PROJECT)
        self._write("smp", _SMP)
        self.admin("""
            qconf -as localhost
            qconf -Msconf scheduler
            qconf -Aprj project
            qconf -Ap smp
            qconf -Aq queue
        """)

    def _write(self, name: str, text: str, **changes: str) -> None:
        """Write one of Grid Engine's key-and-value files, with some values changed."""
        text = text.replace("\\\n", "")
        for key, value in changes.items():
            text = re.sub(rf"^{key}\s.*", f"{key} {value}", text, flags=re.MULTILINE)
        (self.root / name).write_text(text)

    def _await_qmaster(self) -> None:
        self.await_daemon("qmaster", lambda: self.listens(6444))
        self.await_daemon("qmaster", lambda: not self.run("qconf", "-sh", root=True).returncode)
