#!/bin/sh
# Runs "$@", and sees to it that nothing which that starts outlives it or Rhizo.
# This shell is a subreaper, so even a process that detaches itself stays among its descendants.
# Descriptor 3 comes from Rhizo: a line names a signal for them all, and its end means KILL.
# It uses only built-ins, so it works also when no more processes can be started.

exec 4<&0 5>&1 6>&2 </dev/null >/dev/null 2>&1
trap : HUP INT QUIT TERM

# Sends the signal $1 to every descendant but $2. Fails if there was none.
signal_all() {
    found='' level=$$
    while [ -n "$level" ]; do
        below=''
        for parent in $level; do
            for list in /proc/"$parent"/task/*/children; do
                children=''
                read -r children <"$list"
                for child in $children; do
                    [ "$child" = "$2" ] || below="$below $child"
                done
            done
        done
        found="$found$below" level=$below
    done
    [ -n "$found" ] || return 1
    # shellcheck disable=SC2086 # a list of numbers
    kill -s "$1" $found
    return 0
}

# Without /proc, the process group is all that can be reached.
own_group() { [ -e "/proc/$$/task/$$/children" ] || kill -s "$1" 0; }

(
    trap '' HUP INT QUIT TERM
    exec 4<&- 5>&- 6>&-
    read -r self _ </proc/self/stat
    while read -r name <&3; do
        signal_all "$name" "$self" || own_group "$name"
    done
    signal_all KILL "$self" || own_group KILL
) &

(exec "$@" <&4 >&5 2>&6 3<&- 4<&- 5>&- 6>&-)
status=$?

# One may start another just before it is killed. The bound is for one that cannot be killed.
rounds=0
while [ "$rounds" -lt 200 ] && signal_all KILL ''; do
    rounds=$((rounds + 1))
done
exit "$status"
