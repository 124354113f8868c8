"""The script that starts an allocation's agents, and the job that runs it."""

import os
from pathlib import Path
from shlex import join, quote

from runward._backends.batch.settings import BatchSettings
from runward._core.pool.faults import NEXT_LIFE, VACATED
from runward._model.retry import RetryPolicy
from runward._model.spec import JobSpec
from runward._os.processes import TOKEN_VARIABLE, python_command
from runward._protocol.mailbox import AllocationConfig, Mailbox
from runward._store.folder import Folder
from runward.schedulers._registry import allocations_of

# The script stays outside any container, since only there are the scheduler's commands at hand.
_SCRIPT = """\
#!/bin/bash
box={mailbox} job_log={log} key=$(date +%s)-$$ token={name}-$$
trap ': >"$box/warned-$key"' USR1
trap {on_term} TERM
{{ {requeued}; }} >"$box/requeued-$key" 2>/dev/null
[ ! -e {first_news} ] || echo {next_life}
(trap - INT QUIT; export {token}=$token; exec {agents} "$box" "$key") &
agents=$!
while kill -0 $agents 2>/dev/null; do wait $agents; done
wait $agents
status=$?
# Agents that were killed may have left orphans, which not every scheduler keeps track of.
case $status in 0 | {vacated}) ;; *) {sweep} "$token" </dev/null >/dev/null 2>&1 ;; esac
# The scheduler ends a job that it has requeued. If it exited first, it could count as over.
if [ $status = {vacated} ] && {requeue}; then
    trap - TERM
    sleep 60 & wait
fi
exit $status
"""

_SIT_OUT_WARNINGS = "trap : USR1"
"""One that came during a set-up line would pass for that line's failure."""


def agents_command(settings: BatchSettings, nodes: int | None) -> str:
    """It lacks the mailbox and the key. With no `nodes`, it starts one agent where it is run."""
    return _on_nodes(settings, nodes, "runward._agent.main")


def _on_nodes(settings: BatchSettings, nodes: int | None, module: str) -> str:
    spread = allocations_of(settings.cluster.scheduler).on_each_node(nodes) if nodes else ""
    python = [*settings.launcher, settings.python, *python_command(module)[1:]]
    return f"{spread} {join(python)}".strip()


def job_for(settings: BatchSettings, folder: Folder, brief: AllocationConfig, cwd: str) -> JobSpec:
    """It is never submitted again: the run decides whether it wants another."""
    allocations, node = allocations_of(settings.cluster.scheduler), brief.node
    assert node is not None
    several = brief.nodes if brief.nodes > 1 else None
    script = _SCRIPT.format(
        mailbox=quote(str(folder.mailbox)),
        log=quote(str(Path(folder.job, "attempt-1.log"))),
        on_term=":" if brief.nodes > 1 else "'kill -TERM $agents'",
        requeued=allocations.requeued_command,
        first_news=quote(str(Mailbox(folder.mailbox).news.path(1))),
        next_life=quote(NEXT_LIFE),
        name=os.urandom(8).hex(),
        token=TOKEN_VARIABLE,
        agents=agents_command(settings, several),
        sweep=_on_nodes(settings, several, "runward._agent.strays"),
        vacated=VACATED,
        requeue=allocations.requeue_command if brief.is_private else "false",
    )
    size = {
        "nodes": allocations.spans_nodes and brief.nodes,
        "tasks": allocations.spans_nodes and brief.nodes,
        "cpus": node.cpus > 1 and int(node.cpus),
        "gpus": node.gpus,
        "memory_mb": node.memory_mb,
    }
    ours = allocations.directives(int(brief.warning_s), requeue=brief.is_private)
    return JobSpec(
        cluster=settings.cluster,
        name=folder.root.name,
        script=script.encode(errors="surrogateescape"),
        argv=(),
        settings=settings.settings | {key: value for key, value in size.items() if value},
        directives=(*ours, *settings.directives),
        setup=(_SIT_OUT_WARNINGS, *settings.setup) if settings.setup else (),
        cwd=cwd,
        retry=RetryPolicy(max_failures=0, max_preemptions=0),
    )
