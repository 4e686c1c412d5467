//! Jobs that a naive checker would refuse. Each passes in silence.

use super::Lab;

#[test]
fn the_log_directory_does_not_exist_yet() {
    Lab::new().is_silent(&[
        "sbatch -o logs/%x/%j.out -e @/pfs/new/%4a.err job.sh",
        "srun -o new/out true",
    ]);
}

#[test]
fn the_log_is_no_file() {
    Lab::new().is_silent(&[
        "sbatch -D @/datasets -o none job.sh",
        "sbatch -D @/datasets -o /dev/null -e /dev/stderr job.sh",
        "srun -D @/datasets -i a -o all -e 0 true",
        "salloc -D @/datasets",
        "srun prof -o @/datasets/x app",
        "srun -o @/tmp/log true",
        "#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -D @/datasets\n",
        "##SBATCH -o @/datasets/a\n# SBATCH -o @/datasets/b\ntrue\n#SBATCH -o @/datasets/c\n",
    ]);
}

#[test]
fn the_mount_source_is_made_earlier_or_only_on_workers_or_is_scratch() {
    Lab::new().is_silent(&[
        "mkdir -p @/pfs/run/a\nsrun IMAGE --container-mounts=@/pfs/run:/run true",
        "D=@/pfs/run-$SLURM_JOB_ID; mkdir $D\nsrun IMAGE --container-mounts=$D:/run true",
        "[ -d @/pfs/dat ] || mkdir @/pfs/dat\nsrun IMAGE --container-mounts=@/pfs/dat:/run true",
        "python prepare.py\nsrun IMAGE --container-mounts=@/pfs/prepared:/run true",
        "#SBATCH --container-mounts=@/pfs/run:/run\nmkdir @/pfs/run\nsrun IMAGE true",
        "enroot import -o @/pfs/image2.sqsh docker://x\nsrun --container-image=@/pfs/image2.sqsh true",
        "srun IMAGE --container-save=@/pfs/image2.sqsh true\nsrun --container-image=@/pfs/image2.sqsh true",
        "srun IMAGE --container-mounts=@/nvme/x:/a,@/raid:/b,@/unmounted/x:/c,@/absent/x:/d,/dev/gdrdrv true",
        "srun IMAGE --container-mounts=@/scratch/7/data:/data,./missing:/m:nofail,tmpfs:/t:size=1m,umount:/tmp true",
        "\nsrun --container-image=$SSTAGE_DIR/i.sqsh --container-mounts=$SSTAGE_DIR/data:/data true",
    ]);
}

#[test]
fn the_source_to_stage_cannot_be_seen_from_here() {
    Lab::new().is_silent(&[
        "srun --stage-to-scratch=@/nvme/a,@/tmp/b,@/unmounted/c,@/absent/d,@/pfs/%j,@/pfs/%u/f true",
        "srun --stage-to-scratch=@/unmounted/*.tar,@/pfs/d*/?.tar,@/common/mnist,@/pfs/data/a.tar true",
    ]);
}

#[test]
fn the_path_is_in_the_image_the_home_a_site_mount_or_an_environment_file() {
    let lab = Lab::new().configured("containers.site_mounts = [\"@/archive\"]");
    lab.write("@/enroot/mounts.d/site.fstab", "@/datasets @/datasets none x-create=dir,rbind,ro");
    lab.is_silent(&[
        "srun IMAGE --container-workdir=/workspace /opt/conda/bin/python t.py --output_dir /workspace/out",
        "srun IMAGE python @/pfs/home/t.py --data @/datasets/mnist @/archive/a",
        "srun IMAGE --environment=site.toml python --data @/pfs/data",
        "srun --environment=site.toml --container-mounts=@/pfs/out:@/datasets t --save @/datasets/x",
        "#SBATCH --environment=site.toml --container-mounts=@/pfs/out:@/datasets\nt --save @/datasets/x",
    ]);
}

#[test]
fn container_and_host_paths_differ() {
    Lab::new().is_silent(&[
        "srun IMAGE --container-mounts=@/pfs/out:@/datasets t --save @/datasets/x",
        "srun IMAGE --container-mounts=@/pfs/out:/out,@/pfs/data:@/datasets t --save /out/link/x",
        "srun IMAGE --container-mounts=@/datasets:/d:ro,@/pfs/out:/d/out t --save /d/out/x",
        "srun apptainer exec -B @/pfs/out:@/datasets i.sif t --save @/datasets/x",
        "srun --container=/bundle t --save @/datasets/x",
    ]);
}

#[test]
fn the_write_is_beside_or_below_what_is_read_only() {
    Lab::new().is_silent(&[
        "srun IMAGE --container-mounts=@/datasets:/d t --data /d/mnist --load /d/a --checkpoint /d/b",
        "srun t --save @/datasets2/x --output_dir @/archive/new/x --save-dir @/datasets/inbox/x",
        "srun t --save @/datasets/away/x --output_dir @/datasets/../pfs/x",
        "srun IMAGE --container-mounts=@/pfs/out:/out:ro t --save /out/nested/x",
        "sbatch -o @/datasets/%N/x job.sh",
        "sbatch -o /var/log/jobs/%j job.sh",
        "\nt --save @/datasets/$WHERE/x",
    ]);
}

#[test]
fn the_dataset_is_only_read() {
    Lab::new().is_silent(&["T=$SLURM_TMPDIR
        cp @/datasets/a.tar $T; tar xf @/datasets/a.tar -C $T; rsync -a @/datasets/a/ $T
        ln -s @/datasets/a $T; wc < @/datasets/a 2>&1; tar -c -C @/datasets -f $T/a.tar .
        cd @/datasets/mnist; cp -t $T a b; set -o pipefail; grep -o a b"]);
}

#[test]
fn the_container_is_reused_or_comes_from_a_registry() {
    Lab::new().is_silent(&[
        "srun --container-name=c t --data @/datasets/mnist --save @/datasets/x",
        "srun --container-name=c:exec --container-mounts=@/pfs/nothing:/a true",
        "srun --container-image=nvcr.io/x/y:tag true",
        "salloc --container-mounts=@/pfs/data",
        "\nsrun --container-mounts=@/pfs/data $CONTAINER t --save @/datasets/x",
        "\nsrun IMAGE --container-mounts=$MOUNTS t @/pfs/data --save @/datasets/x",
        "export PYXIS_CONTAINER_MOUNTS=$(site-mounts)\nsrun IMAGE t @/pfs/data",
    ]);
}

#[test]
fn the_path_is_only_text() {
    Lab::new().is_silent(&["# t --save @/datasets/x
        echo t --save @/datasets/x; srun echo --save @/datasets/x
        if [ -n \"${FORCE:-}\" ]; then touch @/datasets/x; fi
        test -w @/datasets && touch @/datasets/x
        t --save s3://bucket@/datasets/x
        mkdir -p @/datasets/mnist"]);
}

#[test]
fn scratch_is_shared_storage_at_this_site() {
    let mut lab = Lab::new();
    lab.mounts += "\n9 1 0:9 / @/scratch rw - beegfs b rw";
    lab.is_silent(&["sbatch -o @/scratch/alice/%j.out job.sh", "srun t --save @/scratch/7/x"]);
}

#[test]
fn results_on_one_node_are_brought_back() {
    Lab::new().is_silent(&[
        "#SBATCH --stage-out=out:@/pfs/out\nsrun t --save $SSTAGE_DIR/out/a",
        "t --save @/tmp/out\ncp -r @/tmp/out/* @/pfs/out",
        "ln -s @/pfs/out @/tmp/out\nt --save @/tmp/out/a",
        "\nsrun IMAGE --container-mounts=$SSTAGE_DIR:/s,@/pfs/out:/o bash -c 't --save /s/a; cp -r /s/a /o'",
    ]);
}

#[test]
fn what_is_written_on_one_node_is_a_later_commands_input() {
    Lab::new().is_silent(&[
        "prepare --output_dir $SSTAGE_DIR/tokens\nsrun t --data=$SSTAGE_DIR/tokens/a",
    ]);
}

#[test]
fn a_later_flag_overrides_a_default() {
    Lab::new().is_silent(&["srun t --output_dir @/datasets/x --output-dir=@/pfs/out"]);
}

#[test]
fn pyxiss_variables_count_as_the_node_gets_them() {
    let stale = Lab::new().with("PYXIS_CONTAINER_IMAGE", "@/pfs/gone.sqsh");
    stale.is_silent(&["sbatch --export=NONE job.sh", "srun --export=HOME,A=1 true"]);
    stale.finds(
        "error",
        "missing-image",
        &[("srun --export=ALL,A=1 true", ""), ("srun --export=PYXIS_CONTAINER_IMAGE true", "")],
    );
    let good = Lab::new().with("PYXIS_CONTAINER_IMAGE", "@/pfs/image.sqsh");
    good.with("PYXIS_CONTAINER_MOUNTS", "@/pfs/out:@/datasets").is_silent(&[
        "srun --export=ALL,PYXIS_CONTAINER_IMAGE=@/pfs/gone.sqsh true",
        "srun --export=\"ALL\" t --save @/datasets/x",
    ]);
    Lab::new().is_silent(&[
        "srun --export=ALL,PYXIS_CONTAINER_IMAGE=i,PYXIS_CONTAINER_MOUNTS=@/pfs/out:@/datasets t --save @/datasets/x",
        "module load data\nsrun IMAGE --container-mounts=${DATA_DIR:-}:/data true",
    ]);
}

#[test]
fn the_step_stages_its_own_mount_source() {
    let mut lab = Lab::new();
    lab.mounts += "\n9 1 0:9 / @/scratch rw - beegfs b rw";
    lab.is_silent(&[
        "srun IMAGE --stage-to-scratch=@/pfs/data --container-mounts=@/scratch/7/data:/d true",
    ]);
}

#[test]
fn a_datasets_writers_may_write_to_it() {
    let group = nix::unistd::Group::from_gid(nix::unistd::getegid()).unwrap().unwrap();
    let mut lab = Lab::new();
    lab.config =
        lab.config.replace("\"dataset\"", &format!("\"dataset\", writers = [{:?}]", group.name));
    lab.is_silent(&["sbatch -o @/datasets/log job.sh"]);
}
