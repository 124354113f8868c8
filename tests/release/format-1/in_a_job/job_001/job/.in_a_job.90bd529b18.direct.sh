#!/bin/bash
#DIRECT -name in_a_job.90bd529b18
#DIRECT -o attempt-1.log
#DIRECT -e attempt-1.log

readonly rw_job=$PWD rw_stem=$PWD/attempt-1 rw_task=0
rw_id=$RUNWARD_DIRECT_JOB_ID
case $rw_id in *\[*\]*) rw_id=${rw_id%%\[*}[]${rw_id#*\]} ;; esac
rw_tell() { echo "$rw_task $*" >>"$rw_stem.outcome"; }

# If a reply was lost, this attempt may have been submitted twice. Only one job may run it.
rw_claim() (
    umask go-w
    draft=$rw_stem.claim.$(uname -n).$$
    trap 'rm -f "$draft"' EXIT
    echo "$rw_id" >"$draft" || exit
    ln "$draft" "$rw_stem.claim" || { set -C; echo "$rw_id" >"$rw_stem.claim"; }
)
if rw_claim 2>/dev/null; then rw_first=yes; else rw_first=; fi
rw_owner=$(cat "$rw_stem.claim") || exit 1
if [ "$rw_owner" != "$rw_id" ]; then
    echo "runward: job $rw_id is leaving, as this attempt belongs to $rw_owner"
    exit 0
fi
rw_tell started

rw_run() {
    trap - INT QUIT # The shell ignores these in what it starts with &.
    trap 'exit $(($? ? $? : 1))' EXIT # Leaving before the `exec` below is never a success.
    exec >>"$rw_stem.out" 2>&1
    cd -- /tmp/runward-format-1 || exit
    for rw_name in SLURM_SUBMIT_DIR PBS_O_WORKDIR SGE_O_WORKDIR LS_SUBCWD; do
        [ -z "${!rw_name-}" ] || export "$rw_name=$PWD"
    done
    export RUNWARD_ATTEMPT=1
    rw_tell script
    exec -- "$rw_job"/script
}
rw_run &
rw_child=$!

rw_forward() { rw_woken=yes rw_signal=$1; kill -$1 $rw_child 2>/dev/null; }
trap 'rw_tell terminated; rw_forward TERM' TERM
for rw_name in HUP INT QUIT USR1 USR2 ALRM URG XCPU; do
    trap "rw_forward $rw_name" $rw_name
done
rw_woken=yes
while [ -n "$rw_woken" ]; do
    rw_woken=
    wait $rw_child
    rw_status=$?
done
# bash 5.2 loses the status of a child that dies of a signal just as it gets one itself.
[ $rw_status -ge 0 ] || rw_status=$((128 + $(kill -l $rw_signal)))
rw_tell exited $rw_status
exit $rw_status
