"""Why the qsub of PBS Pro, OpenPBS or Torque refuses a job."""

from runward._model.exit_codes import Exit
from runward.schedulers._replies import QueueFull
from runward.schedulers._tabular import OUTAGE, Rules

REFUSALS: Rules = (
    (
        None,
        r"cannot connect|pbs_iff|trqauthd|background qsub|communicat|End of File|Failed to save",
    ),
    # The last is also what Torque says while the server's directory service is down.
    (None, rf"shutting down|System error|not enabled|{OUTAGE}|not exist in server password file"),
    (QueueFull, r"would exceed .*limit|Maximum number of jobs|too many (\w+ )?jobs"),
    (Exit.INVALID_QUEUE, r"Unknown queue|No default queue|rejected by all possible destinations"),
    (Exit.INVALID_QUEUE, r"Access to queue is denied"),
    (Exit.NOT_PERMITTED, r"Bad [UG]ID|Unauthorized Request|Access from host not allowed"),
    (Exit.INVALID_ACCOUNT, r"(account|project).*(required|invalid|not (valid|found|exist))"),
    (Exit.INVALID_ACCOUNT, r"(invalid|unknown|no such|specify an?|valid) (account|project)"),
    (Exit.INVALID_QOS, r"^qsub: .*\bqos\b"),
    (Exit.INVALID_TIME_LIMIT, r"^qsub: .*wall ?time"),
    (Exit.INVALID_DEPENDENCY, r"Invalid Job Dependency|Unknown Job Id"),
    (
        Exit.INVALID_RESOURCES,
        r"(violates|exceeds) .*resource limits|(Unknown|invalid) (resource|node)",
    ),
    (Exit.INVALID_RESOURCES, r"cannot be used with .?select|feasible nodes|array .*exceeds"),
    (Exit.INVALID_SCRIPT, r"script (file|is)|must be an ascii|opening script|DOS/Windows"),
    (Exit.INVALID_OPTION, r"(illegal|invalid|undefined|unknown) (-\w+ value|option|attribute)"),
    (Exit.INVALID_OPTION, r"directive error|^usage: qsub|Cannot set attribute|Bad time spec"),
    # Hooks and submit filters speak freely, but mostly of what must or may not be.
    (Exit.REFUSED_BY_SITE, r"^qsub: .*\b(rejected|must|required|not (allowed|permitted))\b"),
)
