"""Why sbatch refuses a job, and why a job that it took can never run."""

from runward._model.exit_codes import Exit
from runward.schedulers._replies import QueueFull
from runward.schedulers._tabular import OUTAGE, Rules

# The limits of a QOS or an association are named by pattern: QOSMaxCpuPerJobLimit, AssocGrpGRES.
# Those on one job can never be met. Those on a user or a group wait for other jobs to end.
_JOB_TIME = r"\b(QOS|Assoc)Max(WallDuration|\w+Minutes)PerJob"
_JOB_SIZE = r"\b(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?\b|\bQOSMin[A-Z]\w+|\bMaxMemPerLimit\b"

REFUSALS: Rules = (
    (QueueFull, r"submission failed: Resource temporarily unavailable|Unable to create job record"),
    (
        None,
        r"Socket timed out|Unable to contact slurm|Zero Bytes|authentication error|standby mode",
    ),
    (None, r"(Message|Communication) \w+ failure|Unexpected m(essage|issing)|configuration file"),
    (Exit.INVALID_OPTION, r"\A\s*sbatch: error: No cluster .* known by database"),
    (None, r"can't be reached now|submissions disabled|not available (now|\((inactive|down))"),
    # --test-only says this of a valid job too, while the nodes are drained.
    (None, r"\A\s*allocation failure: Requested node configuration"),
    (QueueFull, r"(error:|violates) (QOS|Assoc|Association)?(Max|Grp)?(Submit)?Jobs?(Per|Limit)"),
    (QueueFull, r"too many (\w+ )?jobs|max(imum)? (number of )?jobs\b.*(FAILED|reached|exceeded)"),
    (Exit.INVALID_TIME_LIMIT, rf"error: ({_JOB_TIME})"),
    (Exit.INVALID_RESOURCES, rf"error: ({_JOB_SIZE})"),
    (Exit.INVALID_ACCOUNT, r"error: (QOS|Assoc)Grp(\w+(?<!Run)Minutes|Wall)"),
    # At submission, Slurm checks a shared limit only against this one job's size.
    (Exit.INVALID_RESOURCES, r"error: ((QOS|Assoc)Grp|(QOS)?Max\w+Per(User|Account))"),
    (Exit.INVALID_ACCOUNT, r"Invalid (account|wckey)|account has breached"),
    (Exit.INVALID_QUEUE, r"Invalid partition|(failed|failure): No partition specified"),
    (Exit.INVALID_QUEUE, r"not permitted to use this partition|Multiple partition job"),
    (Exit.INVALID_QOS, r"Invalid qos"),
    (
        Exit.INVALID_TIME_LIMIT,
        r"time limit is invalid|Invalid (--)?time(-min)? specifi(?!\w+ \(pos)",
    ),
    (Exit.INVALID_DEPENDENCY, r"Job dependency problem|Circular job dependency"),
    (Exit.INVALID_RESOURCES, r"node configuration is not available|can not be satisfied"),
    (Exit.INVALID_RESOURCES, r"count specification invalid|More processors|more (tasks|threads)"),
    (Exit.INVALID_RESOURCES, r"(Invalid|Duplicate) (generic res|GRES|Trackable|licen|node name)"),
    (Exit.INVALID_RESOURCES, r"Invalid (preferred )?feature|Memory required|nodes not in this"),
    (Exit.INVALID_RESOURCES, r"reservation is invalid|GRES option unsupported|Job size spec"),
    (Exit.INVALID_RESOURCES, r"Burst Buffer (request invalid|resource limit)|more ports than"),
    (
        Exit.NOT_PERMITTED,
        r"Access/permission denied|Access denied|Buffer permission|only permitted",
    ),
    (Exit.NOT_PERMITTED, r"Invalid (user|group) id"),
    (None, OUTAGE),
    (Exit.INVALID_SCRIPT, r"look like a batch script|Batch script (contains|is empty)|too long$"),
    (Exit.INVALID_SCRIPT, r"Unable to open file|found in batch script|script not specified"),
    (Exit.INVALID_SCRIPT, r"Unmatched [`'\"]|cannot handle scripts|NULL characters"),
    (Exit.INVALID_OPTION, r"sbatch --help|(unrecognized|invalid) option|mutually exclusive"),
    (Exit.INVALID_OPTION, r"^sbatch: (error|fatal): .*\b(invalid|bad)\b.*(--\w|argument|value)"),
    (Exit.INVALID_OPTION, r"(failed|failure): .*(invalid|not supported|does not permit)"),
    # A site's filter explains itself in its own words, and Slurm adds an error that says nothing.
    (Exit.REFUSED_BY_SITE, r"error: .+\n(.*\n)*.*(failed|failure): Unspecified error"),
    (Exit.REFUSED_BY_SITE, r"cli_filter plugin terminated|submi\w+ filter|^--> .*\bFAILED"),
    (Exit.REFUSED_BY_SITE, r"error: .*\b(job|request)\b.*\b(rejected|denied|not allowed)"),
    (Exit.REFUSED_BY_SITE, r"error: .+\n.*(failed|failure): Job violates accounting/QOS policy"),
)

# Not InvalidAccount: Slurm 22.05 with no accounting says that of jobs that merely wait.
NEVER_RUNNABLE = (
    (Exit.INVALID_TIME_LIMIT, rf"^PartitionTimeLimit|{_JOB_TIME}"),
    (Exit.INVALID_RESOURCES, rf"^Partition(NodeLimit|Config)|^BadConstraints|{_JOB_SIZE}"),
    (Exit.INVALID_DEPENDENCY, r"^DependencyNeverSatisfied"),
    (Exit.INVALID_ACCOUNT, r"^AccountNotAllowed|account not permitted to use"),
    (Exit.INVALID_QOS, r"^InvalidQOS|^QOSNotAllowed|QOS not permitted to use"),
    (Exit.INVALID_QUEUE, r"not in group permitted to use"),
)
