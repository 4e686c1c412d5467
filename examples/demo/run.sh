#!/bin/bash
# `make demo` and `make demo-shell`: one job, or a prompt, on a throwaway cluster. Needs root.
#
#   run.sh demo|demo-shell [DATA_DIR]
set -euo pipefail
here=$(realpath "$(dirname "$0")")

start_cluster() {
    local data=${2:-/usr/share/datasets/fashion-mnist} name=fashion-mnist megabytes files
    if [ ! -d "$data" ]; then echo "DATA must be a directory, and $data is not one" >&2 && exit 2; fi
    if [ $# = 2 ]; then name=my-data; fi
    files=$(du -sx --inodes "$data/" | cut -f1)
    megabytes=$(du -sxm "$data/" | cut -f1)
    LAB=$data TOOLS=$here DISKS=/var/tmp \
        SCRATCH=ext4:$((megabytes * 5 / 4 + files / 128 + 1024))M:$((files * 5 / 4 + 65536)) \
        exec "$here/../../tools/cluster.sh" run.sh "inside-$1" "$name"
}

prepare() {
    mkdir -p "/common/datasets/$1"
    mount --bind /lab "/common/datasets/$1"
    install -o alice -m 644 "$here"/{job.sbatch,train.py} /pfs/alice
    if [ "$1" != fashion-mnist ]; then
        sed -i "s/python3 train.py --data/du -sh/; s/fashion-mnist/$1/" /pfs/alice/job.sbatch
    fi
    echo "Two nodes of $(sinfo -V) are up, in private namespaces."
}

# Shows a command and runs it.
as_alice() {
    printf '\nalice@ctl$ %s\n' "$1"
    cluster-host run ctl alice bash -c "$1"
}

demo() {
    local status=0
    as_alice 'cat job.sbatch'
    as_alice 'sbatch job.sbatch'
    # sbatch --wait would look only every few seconds.
    while [ -n "$(squeue -h)" ]; do sleep 0.2; done
    as_alice 'cat slurm-1.out'
    [ "$(squeue -h -t all -j 1 -o %T)" = COMPLETED ] || status=1
    for node in n1 n2; do
        printf '\nroot@%s# ls /scratch\n' $node
        cluster-host run $node root ls /scratch | grep . && status=1 || echo '(empty)'
    done
    return $status
}

case ${1:-} in
demo | demo-shell) start_cluster "$@" ;;
inside-demo)
    prepare "$2"
    demo
    ;;
inside-demo-shell)
    prepare "$2"
    echo "You are alice. Try: sbatch job.sbatch, squeue, sstage volumes. Leaving ends the cluster."
    cluster-host run ctl alice bash -i || :
    ;;
*) echo "usage: run.sh demo|demo-shell [DATA_DIR]" >&2 && exit 2 ;;
esac
