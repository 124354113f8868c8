"""The shell scripts that start agents: in a batch job of ours, or in the user's allocation."""

import os
from pathlib import Path
from shlex import join, quote

from runward._backends.batch.settings import BatchSettings
from runward._batch.shell import quoted
from runward._core.pool.faults import NEXT_LIFE, VACATED
from runward._model.retry import RetryPolicy
from runward._model.spec import JobSpec, TrainSpec
from runward._os.processes import TOKEN_VARIABLE, python_command
from runward._protocol.mailbox import AllocationConfig, Mailbox
from runward._store.folder import Folder
from runward._store.standby import StandbyFolder
from runward.schedulers._registry import allocations_of

# The script stays outside any container, since only there are the scheduler's commands at hand.
_JOB_SCRIPT = """\
#!/bin/bash
box={mailbox} job_log={log} key=$(date +%s)-$$ token={name}-$$
warn() {{
    {{ {notice}; }} >"$box/asked-$key" 2>/dev/null
    mv "$box/asked-$key" "$box/warned-$key"
}}
trap warn USR1
trap {on_term} TERM
{{ {requeued}; }} >"$box/requeued-$key" 2>/dev/null
{{ {limits}; }} >"$box/limits-$key" 2>/dev/null &
[ ! -e {first_news} ] || echo {next_life}
{start_standby}(trap - INT QUIT; export {token}=$token; {start_agents}) &
agents=$!
while kill -0 $agents 2>/dev/null; do wait $agents; done
wait $agents
status=$?
# Agents that were killed may have left orphans, which not every scheduler keeps track of.
case $status in 0 | {vacated}) ;; *) {kill_strays} "$token" </dev/null >/dev/null 2>&1 ;; esac
# The scheduler ends a job that it has requeued. If it exited first, it could count as over.
if [ $status = {vacated} ] && {requeue}; then
    trap - TERM
    sleep 60 & wait
fi
exit $status
"""

# A standby that is killed is started again, and the job outlasts it: it may be the controller.
_START_STANDBY = """\
mkdir -p {folder}; rm -f {failed}
(
    trap : TERM USR1 USR2
    for try in 1 2 3 4 5 6 7 8 9 10; do
        {standby} $PPID {name} $$ "$token"
        status=$?
        [ $status -gt 128 ] || break
    done
    [ $status = 0 ] || : >{failed}
    : >{pid}
) </dev/null >>{log} 2>&1 &
echo $! >{pid}
"""

# If a set-up line has failed, no standby was started, and nobody else may be there to tell of it.
_AWAIT_STANDBY = """\
if [ -e {pid} ]; then
    while read -r rw_pid <{pid} && kill -0 "$rw_pid" 2>/dev/null; do sleep 0.05; done
    rm -f {pid}
else
    mkdir -p {folder}
    {standby} $$ {name} </dev/null >>{log} 2>&1
fi
"""

_IGNORE_WARNINGS = "trap : USR1"
"""A warning signal that came during a set-up line would pass for that line's failure."""


def script_in_given_allocation(
    settings: BatchSettings, config: AllocationConfig, mailbox: Mailbox, key: str
) -> str:
    """Build the script that runs the set-up lines and then becomes the agents' job step.

    The mailbox's "setup" mark holds the set-up line that is running, and is empty afterwards.
    """
    mark = quote(str(mailbox.mark("setup", key)))
    # The lead agent ends when its standard input closes, and no set-up line may wait on that.
    setup = [
        f"printf %s {quote(line)} >{mark}; eval {quote(line)} </dev/null || exit"
        for line in settings.setup
    ]
    allocations = allocations_of(settings.cluster.scheduler)
    spread = allocations.on_each_node(config.nodes, os.environ, outlasts_nodes=config.is_elastic)
    start = _start_agents(settings, spread, quote(str(mailbox.folder)), quote(key))
    return "\n".join([*setup, f": >{mark}", start])


def job_for(
    settings: BatchSettings,
    folder: Folder,
    config: AllocationConfig,
    training: TrainSpec,
    *,
    leaves_cpus: bool,
) -> JobSpec:
    """Build an allocation's batch job. It is never retried: the run asks for another if need be.

    If it `leaves_cpus` to the site, it asks only for the least that it needs.
    """
    allocations, node = allocations_of(settings.cluster.scheduler), config.node
    assert node is not None
    # Even one node gets a job step, since Slurm tells only steps that a grace time has begun.
    spread = allocations.on_each_node(config.nodes, {}, outlasts_nodes=config.is_elastic)
    marks, name = StandbyFolder(folder), folder.run
    of_standby = {
        "standby": _standby(settings, folder, training.token),
        "name": quote(name),
        "folder": quote(str(marks.path)),
        **{kind: quote(str(marks.mark(kind, name))) for kind in ("pid", "failed", "log")},
    }
    script = _JOB_SCRIPT.format(
        start_standby=_START_STANDBY.format(**of_standby) * settings.controllers_in_jobs,
        mailbox=quote(str(folder.mailbox)),
        log=quote(str(Path(folder.job, "attempt-1.log"))),
        notice=allocations.notice_command,
        limits=allocations.limits_command,
        on_term=":" if spread else "'kill -TERM $agents'",
        requeued=allocations.requeued_command,
        first_news=quote(str(Mailbox(folder.mailbox).news.path(1))),
        next_life=quote(NEXT_LIFE),
        name=os.urandom(8).hex(),
        token=TOKEN_VARIABLE,
        start_agents=_start_agents(settings, spread, '"$box"', '"$key"'),
        kill_strays=_on_nodes(settings, spread, "runward._agent.strays"),
        vacated=VACATED,
        requeue=allocations.requeue_command if config.is_private else "false",
    )
    size = {
        "nodes": allocations.spans_nodes and config.nodes,
        "tasks": allocations.spans_nodes and not leaves_cpus and config.nodes,
        "cpus": node.cpus > 1 and not leaves_cpus and int(node.cpus),
        "gpus": node.gpus,
        "memory_mb": node.memory_mb,
    }
    directives = allocations.directives(
        settings.directives,
        int(config.warning_s),
        requeue=config.is_private,
        least_cpus=int(node.cpus) if leaves_cpus else None,
    )
    if config.is_elastic and config.nodes > 1:
        directives = (*allocations.outlasting_nodes, *directives)
    return JobSpec(
        cluster=settings.cluster,
        name=folder.root.name,
        script=script.encode(errors="surrogateescape"),
        argv=(),
        settings=settings.settings | {key: value for key, value in size.items() if value},
        directives=directives,
        setup=(_IGNORE_WARNINGS, *settings.setup) if settings.setup else (),
        cwd=training.origin.cwd,
        retry=RetryPolicy(max_failures=0, max_preemptions=0),
        epilogue=_AWAIT_STANDBY.format(**of_standby) * settings.controllers_in_jobs,
    )


def standby_command(settings: BatchSettings, folder: Folder, token: str) -> str:
    """The last line of a follow-up job."""
    return f"{_standby(settings, folder, token)} $$"


def _standby(settings: BatchSettings, folder: Folder, token: str) -> str:
    """A controller needs the scheduler's commands, and so runs outside any launcher."""
    python, *arguments = python_command("runward._controller.standby", folder.root, token)
    return " ".join(map(quoted, [python if settings.launcher else settings.python, *arguments]))


def _start_agents(settings: BatchSettings, spread: str, mailbox: str, key: str) -> str:
    """Return the line that replaces a shell with the agents. `mailbox` and `key` come quoted."""
    return f"exec {_on_nodes(settings, spread, 'runward._agent.main')} {mailbox} {key}"


def _on_nodes(settings: BatchSettings, spread: str, module: str) -> str:
    """Return a command that runs a module on each node. `spread` is from `on_each_node`."""
    python = [*settings.launcher, settings.python, *python_command(module)[1:]]
    return f"{spread} {join(python)}".strip()
