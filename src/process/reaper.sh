#!/bin/sh
# Runs "$@", and sees to it that nothing which that starts outlives it or Rhizo.
# This shell is a subreaper, so even a process that detaches itself stays among its descendants.
# Descriptor 3 comes from Rhizo. A line means TERM for all below so many levels of wrappers, and its end means KILL.
# Killing uses only built-ins, so it works also when no more processes can be started.

exec 4<&0 5>&1 6>&2 </dev/null >/dev/null 2>&1
trap : HUP INT QUIT
trap 'patience=25' TERM
patience=0

# Sends the signal $1 to every descendant but $2 and the top $3 levels. Fails if there was none.
signal_all() {
    found='' level=$$ depth=0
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
        level=$below depth=$((depth + 1))
        [ "$depth" -le "$3" ] || found="$found$below"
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
    exec 4<&- 5>&- 6>&- 7>&-
    read -r self _ </proc/self/stat
    while read -r wrappers <&3; do
        kill -s TERM $$
        signal_all TERM "$self" "$wrappers" || own_group TERM
    done
    signal_all KILL "$self" 0 || own_group KILL
) &
watcher=$!

(exec "$@" <&4 >&5 2>&6 3<&- 4<&- 5>&- 6>&-)
status=$?

# After a TERM, the others get their time to end too.
while [ "$patience" -gt 0 ] && signal_all 0 "$watcher" 0; do
    patience=$((patience - 1))
    # Not by the PATH, on which an agent may have put a program.
    command -p sleep 0.05
done

# One may start another just before it is killed. The bound is for one that cannot be killed.
rounds=0
while [ "$rounds" -lt 200 ] && signal_all KILL '' 0; do
    rounds=$((rounds + 1))
done
exit "$status"
