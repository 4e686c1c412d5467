#!/bin/bash
# Installed as `soak-task`: what each of the campaign's tasks runs. It leaves two notes in NOTES:
# what it found in scratch at its start, and that it has finished writing its results.
#
#   soak-task NOTES STEP SECONDS
shopt -s globstar dotglob nullglob
name=$2.${SLURM_RESTART_COUNT:-0}.$(</proc/sys/kernel/hostname)
note=$1/$name own=/tmp/task.$SLURM_JOB_ID.$name

files=()
if cd "${SSTAGE_DIR:-/nowhere}"; then
    for path in in?/**; do
        if [ ! -d "$path" ]; then files+=("$path"); fi
    done
fi
md5sum -- /dev/null "${files[@]}" >"$note.reading" 2>&1
# A reading that a signal cut short proves nothing.
[ $? -lt 128 ] && mv "$note.reading" "$note.saw" || exit

: >"$own"
if [ "$PWD" = "${SSTAGE_DIR:-}" ] && mkdir -p out/more &&
    printf '%-40000s' "$note" >"out/$name" && printf '%-40000s' "$note" >"out/more/$name"; then
    : >"$note.wrote"
fi
sleep "$3" || exit
[ -e "$own" ] || : >"$note.robbed"
