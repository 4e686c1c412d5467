//! A missing image or mount source is found in scripts as people write them.

use super::Lab;

const GONE: &str = "srun --container-image=@/pfs/gone.sqsh t";

#[test]
fn options_are_read_past_a_word_that_is_unknown() {
    let lab = Lab::new();
    lab.finds("warning", "missing-image", &[
        ("X=; if [ -d /opt/x ]; then X=--flag; fi\nsrun $X --container-image @/pfs/no.sqsh true", "job.sh:3"),
        ("\nsrun $A -l --$B $C -N 2 --container-image @/pfs/no.sqsh true", "no.sqsh"),
    ]);
    // Here it is the program, and the flags are its own.
    lab.is_silent(&["\nsrun $PROFILER -o @/datasets/a t"]);
    // It may hold the mounts.
    lab.is_silent(&["\nsrun $MOUNTS IMAGE t @/pfs/data"]);
}

#[test]
fn a_list_that_branches_add_to_is_still_checked() {
    let list =
        "M=@/pfs/gone:/a\n[ -d /x ] && M=$M,/x:/x\nsrun IMAGE --container-mounts=$M t @/pfs/data";
    Lab::new().finds("warning", "missing-mount-source", &[(list, "@/pfs/gone does not")]);
}

#[test]
fn settings_are_read_from_a_sourced_file_on_shared_storage() {
    let lab = Lab::new();
    let settings = "\n\n\n\nI=@/pfs/gone.sqsh\nstart() { srun --container-image=$I t; }";
    lab.write("@/pfs/home/settings", settings);
    lab.write("@/nvme/settings", settings);
    lab.finds("warning", "missing-image", &[(". ./settings\nstart", "job.sh:3: the image")]);
    lab.is_silent(&[
        ". @/nvme/settings\nstart",
        "I=@/pfs/gone.sqsh; . @/pfs/absent\nsrun --container-image=$I t",
        ". @/pfs/data\n. /dev/zero",
    ]);
}

#[test]
fn commands_that_cannot_have_made_it_do_not_hide_it() {
    let lab = Lab::new();
    for before in [
        "scontrol show hostnames | head -1 >$LIST",
        "mkdir -p @/pfs; date | tee $LOG",
        "srun bash -c 'sync; hostname'",
        "if [ -f /opt/monitor ]; then ssh $HOST monitor; fi",
        "srun IMAGE warm-up $SEED",
        "python sort_nodes.py",
        "mkdir @/pfs/$SLURM_JOB_ID",
        "cp $CONFIG @/pfs/out; chmod +x $SCRIPT",
        "srun --container-name=c bash -c 'cp a b'",
        "[ -d /logs ] && mkdir -p $LOGS",
    ] {
        lab.finds("warning", "missing-image", &[(&format!("{before}\n{GONE}"), "gone.sqsh")]);
    }
    let after_tool = format!("mpirun -N 1 hostname\n{GONE}");
    lab.finds("warning", "missing-image", &[(&after_tool, "unless an earlier command makes it")]);
    let on_dataset = "python prepare.py\nsrun IMAGE --container-mounts=@/datasets/cifar t";
    lab.finds("warning", "missing-mount-source", &[(on_dataset, "cifar")]);
}

#[test]
fn commands_that_may_have_made_it_are_trusted() {
    let lab = Lab::new();
    for before in [
        "./build",
        "mpirun -N 1 sh build.sh",
        "enroot import docker://gone",
        "mkdir -p $DIR",
        "[ -f @/pfs/gone.sqsh ] || ./build.sh",
        "if [[ ! -f @/pfs/gone.sqsh ]]; then make; fi",
        "bash -c \"$BUILD\"",
        "cp $FROM @/pfs/",
        "ssh host 'cp a @/pfs/gone.sqsh'",
        "srun IMAGE --container-mounts=@/pfs:/p bash -c 'cp a /p/gone.sqsh'",
        "cat parts* >@/pfs/gone.sqsh",
        "[ -n \"$NEW\" ] && cat parts* >@/pfs/gone.sqsh",
        "srun IMAGE --container-mounts=@/pfs:/p build",
    ] {
        lab.is_silent(&[&format!("{before}\n{GONE}")]);
    }
}

#[test]
fn a_step_in_a_branch_counts_unless_the_script_has_looked_for_the_path() {
    let lab = Lab::new();
    lab.finds(
        "warning",
        "missing-image",
        &[(&format!("if [ $1 = train ]; then\n{GONE}; fi"), "job.sh:3")],
    );
    lab.is_silent(&[
        &format!("if [ -f @/pfs/gone.sqsh ]; then\n{GONE}; fi"),
        &format!("if [[ -e ../gone.sqsh ]]; then\n{GONE}; fi"),
        &format!("if false; then\n{GONE}; fi"),
    ]);
}

#[test]
fn a_shell_in_a_step_leaves_the_scripts_variables_alone() {
    let script = "I=@/pfs/gone.sqsh; export J=1\nbash -c 'I=a; . x'\nsrun --container-image=$I t";
    Lab::new().finds("warning", "missing-image", &[(script, "gone.sqsh")]);
    Lab::new().is_silent(&["D=@/datasets\nbash -c 'touch $D/a'"]);
}
