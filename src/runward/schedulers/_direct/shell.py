"""The shell programs behind `direct`: POSIX sh, ps and awk, on Linux and macOS.

Each job has a supervisor, which leads a new session and which ps shows as `runward-keeper`. Its
arguments hold the job's name, so a process that has merely inherited its pid is never taken for it.
It exits only after the job's other processes, which it knows by descent, by process group and, on
Linux, by a variable in their environment.

A job's record is a file in its folder: the id, and then how it ended.
"""

VARIABLE = "RUNWARD_DIRECT_JOB_ID"
GRACE_S = 5

# A Mac's name changes with its network, and no Mac is one of several login nodes.
HOST = """$([ "$(uname)" = Darwin ] && echo mac || uname -n)"""

LIST_SUPERVISORS = r"""
processes=$(ps -A -ww -o pid= -o args=) || exit
printf '%s\n' "$processes" | sed -n 's/^ *\([0-9]*\) .* runward-keeper \([^ ]*\) .*/\1-\2/p'
"""
"""Prints PID-NAME for each live supervisor."""

LIST_LIVE_JOBS = (
    f"grep -ahos '{VARIABLE}=[[:graph:]]*' /proc/[0-9]*/environ | sed 's/.*=//' | sort -u"
)
"""Prints the id of each job that has processes, even if somebody has killed its supervisor."""

LIST_JOB_PIDS = f"""grep -lsF "{VARIABLE}=$id" /proc/[0-9]*/environ | cut -d/ -f3"""

# Arguments: the job's name, its record, the script, stdout, stderr and the time limit. It is joined
# into one line, which is how ps must show it.
_SUPERVISOR = rf"""
record=$2 id=$$-$1@{HOST} ending= known=;

members() {{
    known=$(ps -A -o pid= -o ppid= -o pgid= -o stat= | awk -v keeper=$$ -v seeds="$known $(
        {LIST_JOB_PIDS} | tr '\n' ' ')" '
        BEGIN {{ n = split(seeds, list); for (i = 1; i <= n; i++) ours[list[i]]; ours[keeper] }};
        $4 !~ /^Z/ {{ parent[$1] = $2; if ($3 == keeper) ours[$1] }};
        END {{
            do {{
                grew = 0;
                for (pid in parent)
                    if (!(pid in ours) && parent[pid] in ours) {{ ours[pid]; grew = 1 }}
            }} while (grew);
            for (pid in parent) if (pid in ours && pid != keeper) printf "%s ", pid
        }}');
    alive=;
    for pid in $known; do kill -0 $pid && alive="$alive $pid"; done;
    known=$alive;
    [ -n "$known" ];
}};

trap 'ending=${{ending:-cancelled}}' TERM INT HUP;
trap 'ending=${{ending:-timeout}}' ALRM;
(umask go-w; echo "$id" >"$record") || exit;
echo "$id";
exec >/dev/null 2>&1;

{VARIABLE}=$id "$3" >>"$4" 2>>"$5" &
job=$!;
[ -z "$6" ] || {{ sleep "$6" && kill -ALRM $$; }} &
timer=$!;
[ -n "$ending" ] || wait $job;
status=$?;
ending=${{ending:-$status}};
[ -z "$6" ] || [ "$ending" = timeout ] || kill -KILL $timer;

if members; then
    kill -TERM $known;
    deadline=$(($(date +%s) + {GRACE_S}));
    while members; do
        [ "$(date +%s)" -lt $deadline ] || kill -KILL $known;
        sleep 0.1 || sleep 1;
    done;
fi;
echo "$ending" >>"$record"
"""
SUPERVISOR = " ".join(_SUPERVISOR.split())

# macOS has no setsid command, but it has Perl.
DETACH = """
if command -v setsid >/dev/null; then detach() { exec setsid "$@"; }
else detach() { exec perl -MPOSIX -e 'setsid; exec @ARGV' "$@"; }; fi
"""
