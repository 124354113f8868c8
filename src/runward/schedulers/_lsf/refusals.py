"""Why bsub refuses a job. It ends with "Job not submitted." whether or not the fault will pass."""

from runward._model.exit_codes import Exit
from runward.schedulers._replies import QueueFull
from runward.schedulers._tabular import OUTAGE, Rules

REFUSALS: Rules = (
    (QueueFull, r"Pending job threshold reached|too many (\w+ )?jobs|job slot limit reached"),
    (None, rf"LSF is down|not responding|Cannot connect|LSF library call|\bLIM\b|{OUTAGE}"),
    # A host is "non-LSF" for as long as the master hasn't heard from it.
    (None, r"non-LSF host|Queue has been closed|authentication failed|internal (library )?error"),
    (Exit.INVALID_QUEUE, r"No such queue|User cannot use the queue|only accepts interactive"),
    (Exit.INVALID_ACCOUNT, r"(project|user group).*(must|required|invalid|not (valid|found))"),
    (Exit.INVALID_ACCOUNT, r"(invalid|unknown|bad|no such|specify a) (project|user group)"),
    (Exit.INVALID_QOS, r"service class|\bSLA\b"),
    (Exit.INVALID_TIME_LIMIT, r"RUN_?LIMIT|Bad time spec"),
    (Exit.INVALID_DEPENDENCY, r"dependency condition|No matching job found"),
    (Exit.INVALID_RESOURCES, r"Too (many|few) (processors|tasks)|resource requirement|hard limit"),
    (Exit.INVALID_RESOURCES, r"Bad (host name|resource)|not used by the queue|(not )?enough hosts"),
    (Exit.INVALID_RESOURCES, r"Error near .*(select|rusage|span)|Unknown resource|GPU req"),
    (Exit.NOT_PERMITTED, r"User permission denied|Root job submission"),
    (Exit.INVALID_SCRIPT, r"No command is specified|Empty job"),
    (Exit.INVALID_OPTION, r"(illegal|invalid) option|option requires|^Usage: bsub"),
    (Exit.INVALID_OPTION, r"\b(Bad|Invalid|Illegal|No such)\b.*Job not submitted|array index"),
    (Exit.REFUSED_BY_SITE, r"aborted by esub"),
)
