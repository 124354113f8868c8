"""LSF's states, from `bjobs -o`, and its endings, from the long form of bjobs and bhist."""

import re

from runward._model.exit_codes import Exit
from runward._model.jobs import JobStatus, Phase
from runward.schedulers._jobs import ABSENT, exited
from runward.schedulers._replies import unexpected
from runward.schedulers._tabular import first_match

FIELDS = "jobid stat exec_host exit_code pend_reason delimiter='|'"

_NEVER_RUNNABLE = ((Exit.INVALID_DEPENDENCY, r"invalid or never satisfied"),)
_TERMINATIONS = (
    (Exit.OUT_OF_MEMORY, r"^TERM_(MEMLIMIT|SWAP)"),
    (Exit.OUT_OF_WALLTIME, r"^TERM_RUNLIMIT"),
    (Exit.PREEMPTED, r"^TERM_(PREEMPT|LOAD|WINDOW|RC)\b"),
    (Exit.NODE_FAILURE, r"^TERM_(ZOMBIE|REMOVE_HUNG_JOB)"),
    (Exit.CANCELLED, r"^TERM_((FORCE_)?(OWNER|ADMIN)|BUCKET_KILL)"),
    (Exit.LIMIT_EXCEEDED, r"^TERM_(\w+LIMIT|DEADLINE)"),
    (Exit.LAUNCH_FAILED, r"^TERM_(CWD_NOTEXIST|PRE_EXEC_FAIL|DATA|CSM_ALLOC)"),
    (Exit.INVALID_DEPENDENCY, r"^TERM_ORPHAN"),
)


def read_row(line: str) -> tuple[str, JobStatus]:
    row = ["" if field.strip() == "-" else field.strip() for field in line.split("|", 4)]
    if len(row) != 5 or not row[0].isdecimal():
        raise unexpected(line)
    number, state, hosts, exit_code, reason = row
    nodes = tuple(dict.fromkeys(host.rpartition("*")[2] for host in hosts.split(":") if host))
    if state in ("PEND", "PSUSP", "WAIT", "PROV"):
        if code := first_match(_NEVER_RUNNABLE, reason):
            cause = code.because(f"LSF took the job but can never run it: {reason}")
            return number, JobStatus(Phase.NEVER_RUNNABLE, reason, cause=cause)
        return number, JobStatus(Phase.WAITING, reason or state)
    # In the last two states LSF has lost touch with the host, where the job may well be running.
    if state in ("RUN", "USUSP", "SSUSP", "UNKWN", "ZOMBI"):
        return number, JobStatus(Phase.RUNNING, "" if state == "RUN" else state, nodes)
    if state == "DONE":
        return number, exited(0, nodes)
    if state == "EXIT":
        # A job that LSF killed has an exit code too, so the cause waits for the post-mortem.
        status = int(exit_code) if exit_code.isdecimal() else None
        return number, JobStatus(Phase.ENDED, nodes=nodes, exit_status=status)
    raise unexpected(line)


def read_history(text: str) -> JobStatus:
    # Lines are broken at a fixed width, even within a word, and go on after 21 spaces.
    text = re.sub(r"\n {21}", "", text)
    for termination in re.findall(r"TERM_\w+[^.;\n]*", text)[-1:]:
        if code := first_match(_TERMINATIONS, termination):
            return JobStatus(Phase.ENDED, cause=code.because(f"LSF ended the job: {termination}"))
    endings = re.findall(r"Done successfully|Exited with exit code (\d+)|Exited by .*?(\d+)", text)
    if not endings:
        return ABSENT
    status, signal = endings[-1]
    return exited(128 + int(signal) if signal else int(status or 0))
