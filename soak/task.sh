#!/bin/bash
# Installed as `soak-task`: what each of the campaign's tasks runs. It leaves notes in NOTES: what it
# found in scratch at its start and at its end, and that it has finished writing its results.
#
#   soak-task NOTES STEP SECONDS
shopt -s globstar dotglob nullglob
name=$2.${SLURM_RESTART_COUNT:-0}.$(</proc/sys/kernel/hostname)
note=$1/$name own=/tmp/task.$SLURM_JOB_ID.$name

read_inputs() {
    local files=() path
    for path in in?/**; do
        if [ ! -d "$path" ]; then files+=("$path"); fi
    done
    md5sum -- /dev/null "${files[@]}" >"$1.reading" 2>&1
    # A reading that a signal cut short proves nothing.
    [ $? -lt 128 ] && mv "$1.reading" "$1.saw"
}

cd "${SSTAGE_DIR:-/nowhere}" || cd /
read_inputs "$note" || exit

: >"$own"
if [ "$PWD" = "${SSTAGE_DIR:-}" ] && mkdir -p out/more &&
    printf '%-40000s' "$note" >"out/$name" && printf '%-40000s' "$note" >"out/more/$name" &&
    # Each run of a requeued job writes this name.
    echo "$note" >"out/last.$2"; then
    : >"$note.wrote"
fi
sleep "$3" || exit
read_inputs "$note.again" || exit
[ -e "$own" ] || : >"$note.robbed"
