#!/bin/sh
# Stands in for git under Landlock, which cannot put one file in the place of another.
# For the workspace's repository it names the git folder to use. Any other, such as a test's own, is left alone.

is_the_workspaces() (
    while [ $# -gt 0 ]; do
        case $1 in
            -C) cd -- "$2" 2>/dev/null && shift || exit 1 ;;
            -c) shift ;;
            --git-dir* | init | clone) exit 1 ;;
            -*) ;;
            *) break ;;
        esac
        shift
    done
    folder=$(pwd -P)
    while [ -n "$folder" ] && [ ! -e "$folder/.git" ]; do
        folder=${folder%/*}
    done
    [ -z "${GIT_DIR-}" ] && [ "$folder" = "$RHIZO_GIT_TOP" ]
)

if is_the_workspaces "$@"; then
    export GIT_WORK_TREE="$RHIZO_GIT_TOP" GIT_DIR="$RHIZO_GIT_DIR" GIT_COMMON_DIR="$RHIZO_GIT_COMMON_DIR"
fi
exec "$RHIZO_GIT" "$@"
