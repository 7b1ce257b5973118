#!/bin/sh
# The last step before a command, inside any sandbox: start.sh CPU_SECONDS OWN_PIDS COMMAND...
# A line on descriptor 7 tells Rhizo that the sandbox came up.

# shellcheck disable=SC3045 # dash, bash and busybox all have these options
{
    ulimit -c 0
    ulimit -S -t "$1" && ulimit -H -t "$(($1 + 2))"
    # If the machine runs out of memory, this is to go before Rhizo does.
    echo 1000 >/proc/self/oom_score_adj
} 2>/dev/null
own_pids=$2
shift 2
echo >&7
exec 7>&-
[ "$own_pids" = true ] || exec "$@"

# The namespace ends with this shell, so after a TERM it stays until the others have had their time to end.
exec 6>&2 2>/dev/null
trap 'patience=25' TERM
patience=0
(exec "$@" 2>&6 6>&-)
status=$?
while [ "$patience" -gt 0 ] && kill -0 -1; do
    patience=$((patience - 1))
    sleep 0.05
done
exit "$status"
