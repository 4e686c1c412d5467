//! What each rule finds, and the fix that it offers.

use super::Lab;

#[test]
fn a_write_that_is_sure_to_fail_is_refused() {
    let lab = Lab::new();
    lab.finds(
        "error",
        "write-to-read-only",
        &[
            ("sbatch -o @/datasets/%j.out job.sh", "such as --output=@/pfs/home/%j.out"),
            ("#SBATCH -N2 --err @/common/%j/e\n", "(really @/datasets/%j/e)"),
            (
                "sbatch -D @/datasets/mnist job.sh",
                "with no --output, the log @/datasets/mnist/slurm-%j.out",
            ),
            ("sbatch -J x -o @/archive/%x/%u/log job.sh", "the read-only mount @/archive"),
            ("srun -o ../out/link/log true", "dataset volume @/datasets"),
            (
                "srun IMAGE --container-save=@/datasets/i.sqsh true",
                "--container-save=@/pfs/home/i.sqsh",
            ),
            ("salloc --stage-out=out:@/datasets/r", "--stage-out=out:@/pfs/home/r"),
            ("srun --prune-checkpoints=@/datasets/mnist:2 true", "own files on a writable volume"),
            ("srun python t.py --output-dir @/datasets/run", "--output-dir @/pfs/home/run"),
            ("srun t --trainer.callbacks.dirpath=@/datasets/run", "dirpath="),
            ("#SBATCH -o @/datasets/logs/%x/%j.out\n", "@/datasets/logs/job.sh/"),
            ("srun -n1 true : -n1 t --save=@/datasets/run", "--save="),
            (
                "srun IMAGE --container-mounts=@/datasets/mnist:/out t --save /out/x",
                "really @/datasets/mnist/x",
            ),
            (
                "srun IMAGE --container-mounts=@/pfs/out:/out:ro t --save /out/x",
                "drop `ro` from @/pfs/out:/out:ro",
            ),
        ],
    );
    lab.with("SBATCH_OUTPUT", "@/datasets/log").finds(
        "error",
        "write-to-read-only",
        &[("#SBATCH -o log\n", "@/datasets/log")],
    );
}

#[test]
fn a_write_that_is_only_likely_is_a_warning() {
    Lab::new().finds("warning", "write-to-read-only", &[
        ("OUT=@/datasets/run-$SLURM_JOB_ID\nsrun t \\\n --save $OUT", "job.sh:3: --save @/datasets/run-${SLURM_JOB_ID} writes"),
        ("cd @/datasets\ndate > stamp", "job.sh:3: > stamp"),
        ("\nmkdir -p @/datasets/new", "mkdir @/datasets/new"),
        ("\nsrun -o @/datasets/log-$(date +%s) t", "@/datasets/log-…"),
        ("C=\"t --save /o/\\$USER\"\nsrun IMAGE --container-mounts @/datasets/mnist:/o bash -c \"$C\"", "job.sh:3: --save /o/alice"),
        ("sbatch --wrap cp␣a␣@/datasets/a", "--wrap:1: cp to @/datasets/a"),
        ("srun bash -c t␣--save␣@/datasets/a", "--save @/datasets/a"),
        ("srun -D @/datasets t --save out", "really @/datasets/out"),
        ("srun touch @/datasets/a", "touch"),
        ("srun t datamodule.save_dir=@/datasets/mnist", "datamodule.save_dir="),
        ("srun t --save @/datasets/run --launcher srun", "--save"),
        ("\nsrun ${EXTRA:-} t --save @/datasets/a", "--save"),
        ("srun t --corpus.dirpath @/datasets/mnist", "--corpus.dirpath"),
        ("\nrm -r @/datasets/cache", "hint: nothing there can be moved or deleted"),
        ("srun -M other t --save @/datasets/a", "--save"),
    ]);
}

#[test]
fn extract_is_refused_for_what_can_never_be_unpacked() {
    let lab = Lab::new();
    lab.write("@/pfs/data/set.rar", &format!("Rar!\x1a\x07\x01\0{}", "x".repeat(600)));
    lab.write("@/pfs/data/notes.txt", &"words ".repeat(200));
    let job = |entry: &str| format!("sbatch --stage-to-scratch=@/pfs/data/{entry} job.sh");
    lab.finds(
        "error",
        "bad-archive",
        &[
            (&job("set.rar::extract"), "rar"),
            (&job("notes.txt::extract"), "notes.txt"),
            (&job("*:all:extract"), "@/pfs/data/"),
        ],
    );
    lab.finds(
        "warning",
        "bad-archive",
        &[(&job("set.rar::extract --hold"), "unless that changes")],
    );
    // An empty file may still be on its way.
    lab.is_silent(&[&job("set.rar"), &job("a.tar::extract"), &job("*.tar:all:extract")]);
}

#[test]
fn a_log_that_cannot_be_a_file_is_refused() {
    Lab::new().finds(
        "error",
        "unwritable-path",
        &[
            ("sbatch -o @/pfs/out job.sh", "write --output=@/pfs/out/%j.out"),
            ("#SBATCH -e logs/\n", "write --error=logs/%j.out"),
            ("srun -o @/pfs/image.sqsh/a/log true", "@/pfs/image.sqsh is a file"),
        ],
    );
}

#[test]
fn a_mount_list_that_pyxis_fails_on_is_refused() {
    let lab = Lab::new();
    lab.finds(
        "error",
        "bad-mount-list",
        &[("srun IMAGE --container-mounts=@/pfs:../m true", "above the container's root")],
    );
    lab.finds(
        "warning",
        "bad-mount-list",
        &[("E=\nsrun IMAGE --container-mounts=@/pfs,$E true", "empty entry")],
    );
    lab.with("PYXIS_CONTAINER_MOUNTS", "data:/data").finds(
        "warning",
        "bad-mount-list",
        &[("srun IMAGE true", "./data:/data")],
    );
}

#[test]
fn what_is_missing_on_shared_storage_is_refused_with_the_nearest_name() {
    let lab = Lab::new();
    lab.finds(
        "error",
        "missing-mount-source",
        &[
            (
                "srun IMAGE --container-mounts=@/common/mnsit:/d:ro true",
                "did you mean the mount @/datasets/mnist:/d:ro?",
            ),
            ("#SBATCH IMAGE --container-mounts=./new:/d\nmkdir new", "ls @/pfs/home"),
        ],
    );
    lab.finds(
        "error",
        "missing-image",
        &[("srun --container-image=@/pfs/Image.sqhs true", "--container-image=@/pfs/image.sqsh?")],
    );
    lab.finds(
        "error",
        "missing-stage-source",
        &[
            ("salloc --stage-to-scratch=@/pfs/dta/a.tar", "--stage-to-scratch=@/pfs/data/a.tar?"),
            ("srun --stage-to-scratch=@/pfs/d*/*.zip true", "nothing matches"),
            ("srun --stage-to-scratch=@/pfs/data/**/*.zip true", "nothing matches"),
            ("srun --stage-to-scratch=@/pfs/data/{00..99}.tar true", "data/00.tar is missing"),
            (
                "srun --stage-to-scratch=@/pfs/dat/*.tar true",
                "--stage-to-scratch='@/pfs/data/*.tar'?",
            ),
        ],
    );
}

#[test]
fn directories_cannot_share_a_dest() {
    let job = "srun --stage-to-scratch=@/pfs/data:in/,@/pfs/image.sqsh:in/ true";
    Lab::new().finds("error", "stage-collision", &[(job, "a DEST of its own")]);
}

#[test]
fn what_may_yet_appear_is_a_warning() {
    let lab = Lab::new();
    lab.finds(
        "warning",
        "missing-stage-source",
        &[
            ("sbatch -d afterok:1 --stage-to-scratch=@/pfs/later job.sh", "--dependency"),
            ("srun --stage-to-scratch=/no-such-top/a true", "on this machine"),
        ],
    );
    lab.finds(
        "warning",
        "missing-mount-source",
        &[
            ("salloc IMAGE --container-mounts=@/pfs/later", "does not exist"),
            ("srun IMAGE --container-name=c --container-mounts=@/pfs/later true", "does not exist"),
            (
                "python a.py\nA=( IMAGE --container-mounts @/pfs/dta:/d); srun \"${A[*]}\" t",
                "job.sh:3",
            ),
        ],
    );
    lab.finds(
        "warning",
        "missing-image",
        &[("srun --container-image=image.sqsh true", "=./image.sqsh")],
    );
}

#[test]
fn a_path_that_no_mount_passes_in_gets_the_flag_to_add() {
    Lab::new().finds(
        "warning",
        "path-not-mounted",
        &[
            (
                "srun IMAGE t --data @/datasets/mnist",
                "--container-mounts=@/datasets/mnist:@/datasets/mnist:ro",
            ),
            (
                "srun IMAGE --container-mounts=@/pfs/data t --save=@/pfs/out/new",
                "--container-mounts=@/pfs/data,@/pfs/out:@/pfs/out",
            ),
            (
                "srun IMAGE --container-mounts=@/datasets:/d t @/common/mnist",
                "the container has it at /d/mnist",
            ),
            (
                "srun IMAGE t --save @/datasets/x",
                "such as --save @/pfs/home/x, with @/pfs/home among",
            ),
            ("srun IMAGE t @/pfs/data --config @/pfs/home/docker", "@/pfs/data:@/pfs/data"),
            ("srun IMAGE --container-workdir=@/pfs/out t", "--container-workdir=@/pfs/out is not"),
            ("srun IMAGE --no-container-mount-home @/pfs/home/t", "@/pfs/home:@/pfs/home"),
            ("#SBATCH IMAGE\nt --data $SSTAGE_DIR/d", "$SSTAGE_DIR:$SSTAGE_DIR"),
            (
                "#SBATCH --container-mounts=@/pfs/out\nsrun IMAGE bash -c 'cd @/pfs/data'",
                "=@/pfs/out,@/pfs/data:",
            ),
        ],
    );
}

#[test]
fn a_volume_below_a_directory_that_images_fill_must_be_passed_in_too() {
    let mut lab = Lab::new();
    lab.config =
        lab.config.replace("volume = [", "volume = [{ path = '/opt/projects', kind = 'pfs' },");
    lab.finds(
        "warning",
        "path-not-mounted",
        &[("srun IMAGE /opt/bin/t /opt/projects/a", "/opt/projects/a")],
    );
}

#[test]
fn what_pyxis_accepts_in_silence_is_pointed_out() {
    let lab = Lab::new();
    let with = |list: &str| format!("srun IMAGE --container-mounts={list} true");
    lab.finds(
        "warning",
        "unknown-mount-flag",
        &[
            (
                &with("@/pfs:/m:readonly"),
                "mount is writable [unknown-mount-flag]\nhint: write @/pfs:/m:ro",
            ),
            (&with("@/pfs:/m:ro:rprivate"), "write @/pfs:/m:ro+rprivate"),
            (&with("@/pfs:/m:bogus"), "remove `bogus`"),
        ],
    );
    lab.finds("warning", "repeated-mounts", &[
        (&with("@/pfs/out --container-mounts=@/pfs/data"), "--container-mounts=@/pfs/out,@/pfs/data"),
        ("#SBATCH IMAGE --container-mounts=@/pfs/out\n#SBATCH --container-mounts=@/pfs/data\n", "job.sh:3"),
    ]);
    lab.finds(
        "warning",
        "covered-mount",
        &[
            (&with("@/pfs/out:/m,@/pfs/data:/m"), "a target of its own"),
            (&with("@/pfs/out:/m/out,@/pfs/data:/m"), "first: @/pfs/data:/m,@/pfs/out:/m/out"),
        ],
    );
    lab.finds("warning", "mount-on-root", &[(&with("."), ".:/workspace")]);
    lab.finds(
        "warning",
        "writable-dataset-mount",
        &[(&with("@/datasets:/d:rw"), "@/datasets:/d:ro")],
    );
    lab.finds(
        "warning",
        "mounts-without-image",
        &[
            ("srun --container-mounts=@/pfs/nothing true", "--container-image"),
            ("#SBATCH --container-mounts=@/pfs\nsrun true", "--container-image"),
        ],
    );
    lab.is_silent(&[&with("@/pfs/out,@/pfs/out,@/pfs"), &with("@/pfs --container-mounts=@/pfs")]);
}

#[test]
fn a_directive_that_loses_its_meaning_is_pointed_out() {
    let lab = Lab::new();
    lab.finds(
        "warning",
        "unexpanded-directive",
        &[
            ("#SBATCH -o ~/$USER-${SLURM_JOB_ID}.log\n", "write --output=@/pfs/home/alice-%j.log"),
            ("#SBATCH -o ~/run~1/$USERNAME\n", "@/pfs/home/run~1/$USERNAME"),
            (
                "#SBATCH IMAGE --container-mounts=@/pfs/$X:/x\n",
                "sbatch --container-mounts=\"@/pfs/$X:/x\"",
            ),
        ],
    );
    lab.finds(
        "warning",
        "image-cut-at-hash",
        &[("#SBATCH --container-image=reg.example#team/img\n", "='reg.example#team/img'")],
    );
}

#[test]
fn what_only_one_node_has_is_pointed_out() {
    let lab = Lab::new();
    lab.finds(
        "warning",
        "node-local-output",
        &[
            ("sbatch -o @/tmp/log job.sh", "--output=@/pfs/home/log"),
            ("srun IMAGE t --save @/tmp/a", "with @/pfs/home among the mounts"),
            ("\nt --save @/tmp/$SLURM_JOB_ID", "such as --save @/pfs/home/${SLURM_JOB_ID}"),
            ("A=@/tmp/a\nfor i in 1 2; do srun t --load $A --save $A; ls $A; done", "job.sh:3"),
            ("srun -o @/nvme/log-%t true", "other nodes cannot see"),
            ("\nt --save $SLURM_TMPDIR/ckpt/a", "add --stage-out=ckpt:@/pfs/home/results-%j"),
            (
                "#SBATCH --stage-out=logs:@/pfs/out\nt --save $SSTAGE_DIR/ckpt",
                "deleted when the job ends",
            ),
        ],
    );
    lab.finds(
        "warning",
        "node-local-image",
        &[("srun --container-image=@/tmp/i.sqsh true", "=@/pfs/home/i.sqsh")],
    );
}

#[test]
fn an_old_slurm_needs_the_log_directory_made() {
    let lab = Lab { slurm_release: (22, 5), ..Lab::new() };
    lab.finds(
        "warning",
        "missing-log-directory",
        &[("sbatch -o logs/%j.out job.sh", "mkdir -p @/pfs/home/logs")],
    );
    lab.is_silent(&["mkdir logs\nsrun -o logs/a true", "sbatch job.sh"]);
}

#[test]
fn a_cache_on_a_dataset_is_pointed_out_once() {
    let case = ("export HF_HOME=@/datasets/hf\npython a\nsrun python b", "HF_HOME=@/pfs/home/hf");
    Lab::new().finds("warning", "cache-on-dataset", &[case]);
    Lab::new().with("WANDB_DIR", "@/archive").finds(
        "warning",
        "cache-on-dataset",
        &[("\npython a", "WANDB_DIR")],
    );
}

#[test]
fn mounts_offered_for_apptainer_are_checked_the_same_way() {
    let lab = Lab::new().configured("containers.offer_mounts = true");
    let with = |list: &str, command: &str| {
        format!("srun --container-mounts={list} apptainer exec --nv @/pfs/i.sif {command}")
    };
    lab.is_silent(&[&with("@/pfs/out:/out", "t --save /out/a")]);
    lab.is_silent(&["srun --container-mounts=@/pfs/out:@/datasets ./tool.sif --save @/datasets/x"]);
    let pull = "srun --container-mounts=@/pfs/new:/out apptainer pull i.sif docker://x";
    lab.finds("warning", "missing-mount-source", &[(pull, "does not exist")]);
    lab.finds("error", "missing-mount-source", &[(&with("@/pfs/ou:/out", "t"), "@/pfs/out:/out")]);
    lab.finds("error", "bad-mount-list", &[(&with("tmpfs:/t", "t"), "Apptainer cannot bind")]);
    lab.finds(
        "warning",
        "write-to-read-only",
        &[(&with("@/pfs/out:/out:ro", "t --save /out/a"), "drop `ro`")],
    );
    lab.finds(
        "warning",
        "path-not-mounted",
        &[(&with("@/pfs/out", "t @/pfs/data"), "@/pfs/out,@/pfs/data:")],
    );
}
