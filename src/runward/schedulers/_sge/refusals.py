"""Why Grid Engine's qsub refuses a job."""

from runward._model.exit_codes import Exit
from runward.schedulers._replies import QueueFull
from runward.schedulers._tabular import OUTAGE, Rules

REFUSALS: Rules = (
    # This one comes with the words of an outage, but it lasts until somebody renews it.
    (Exit.NOT_PERMITTED, r"certificate (is|has) expired"),
    (None, rf"commlib error|\bgdi\b|unable to (contact|send message to) qmaster|{OUTAGE}"),
    (Exit.LAUNCH_FAILED, r"folder with a line break"),
    (QueueFull, r"only \d+ jobs are allowed"),
    (Exit.INVALID_QUEUE, r"unknown queue|queue .* does not exist"),
    (Exit.INVALID_ACCOUNT, r"\bproject\b.*(not exist|no access)|no (access to|default) project"),
    (Exit.INVALID_ACCOUNT, r"no project assigned"),
    (Exit.INVALID_TIME_LIMIT, r"not a time value"),
    (Exit.INVALID_RESOURCES, r"no suitable queues|unknown resource|parallel environment"),
    (Exit.INVALID_RESOURCES, r'attribute ".*" is not|non.?requestable|advance reservation'),
    (Exit.INVALID_RESOURCES, r"run job: can't resolve hostname"),
    (Exit.INVALID_DEPENDENCY, r"dependency cycle|own jobid in its dependency"),
    (
        Exit.NOT_PERMITTED,
        r"no submit host|privileges|not allowed to (run|submit)|less than minimum",
    ),
    (Exit.INVALID_OPTION, r"^qsub: .*(option|invalid|wrong)|not a valid object name|invalid task"),
    (Exit.INVALID_OPTION, r"read script file because of error: (?!error opening).*option"),
    (Exit.INVALID_SCRIPT, r"Unable to read script file|no script in your request"),
    (Exit.REFUSED_BY_SITE, r"(job|request) (was |is )?rejected|run job: denied|\bJSV\b.*reject"),
)
