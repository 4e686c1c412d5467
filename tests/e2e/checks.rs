//! The checks in the real sbatch, salloc and srun. Each rule's finer points are in src/check.

use crate::cluster::{Builder, Cluster};

const VOLUMES: &str = "
    volume = [
        { path = '/pfs', kind = 'pfs' },
        { path = '/common', kind = 'dataset', writers = ['curators'] },
    ]";

/// With the stand-in for pyxis, an image, and a dataset that the hosts mount writable.
pub fn with_pyxis() -> Builder {
    Cluster::builder()
        .plugstack("required /usr/local/bin/spank_pyxis.so")
        .setup("touch /pfs/image.sqsh; mkdir -m 777 /common/mnist")
        .config(VOLUMES)
}

#[test]
fn a_log_aimed_at_a_dataset_is_refused_however_it_is_given() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    alice.run("ln -s /common/mnist link; printf '#!/bin/sh\\n#SBATCH -e link/e\\n' >job.sh").ok();
    for command in [
        "sbatch -o /common/%j.out --wrap true",
        "sbatch --quiet job.sh",
        "cat job.sh | sbatch",
        "sbatch -n1 : -n1 job.sh",
        "SBATCH_OUTPUT=/datasets/log sbatch --wrap true",
        "cd /common/mnist; sbatch --wrap true",
        "sbatch --chdir link --wrap true",
        "srun --error=link/%t true",
        "salloc --stage-out=out:/common/out true",
        "srun --container-image=/pfs/image.sqsh --container-save=link/i.sqsh true",
        "srun -n1 -- true --output_dir /common/run",
        "srun -n1 true : -n1 true --save=/common/run",
    ] {
        alice
            .run(command)
            .exits(1)
            .says("sstage: error: ")
            .says("[write-to-read-only]")
            .says("/pfs/alice/");
    }
    cluster.root().run("squeue -h -t all").ok().stdout_is("");
    cluster
        .user("carol")
        .sbatch("-o /common/mnist/log", "echo written")
        .wait()
        .completed()
        .says("written");
}

#[test]
fn a_step_is_checked_with_its_real_arguments_unless_its_job_said_otherwise() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    let script = "srun true --save $(echo /common)/run; echo went on";
    alice
        .sbatch("", script)
        .wait()
        .failed()
        .says("error: --save /common/run")
        .never_says("went on");
    alice
        .sbatch("--storage-checks=warn", script)
        .wait()
        .completed()
        .says("warning: --save /common/run");
    alice.sbatch("--storage-checks=off", script).wait().completed().never_says("sstage");
    alice
        .run("salloc --storage-checks=off sbatch -o /common/log --wrap true")
        .fails()
        .says("[write-to-read-only]");

    cluster.configure(&format!("{VOLUMES}\nchecks.at_most = 'warn'"));
    alice.run("srun true --save /common/run").ok().says("sstage: warning: ");
    cluster.configure(&format!("{VOLUMES}\nenabled = false"));
    alice.run("srun true --save /common/run").ok().never_says("sstage");
}

#[test]
fn pyxiss_options_are_read_from_the_command_line_directives_and_variables() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    let srun = |rest: &str| alice.run(&format!("srun --container-image=/pfs/image.sqsh {rest}"));
    srun("--container-mounts=/common/mnsit:/d true")
        .exits(1)
        .says("did you mean the mount /common/mnist:/d?");
    srun("--container-mounts=/pfs:/p:ro true --save /p/x").exits(1).says("drop `ro`");
    srun("true --data /common/mnist")
        .ok()
        .says("--container-mounts=/common/mnist:/common/mnist:ro");
    srun("--container-mounts=/pfs --container-mounts=/common true").ok().says("[repeated-mounts]");
    srun("--no-container-mount-home true /pfs/alice").ok().says("[path-not-mounted]");
    alice
        .run("PYXIS_CONTAINER_IMAGE=/pfs/image.sqsh PYXIS_CONTAINER_MOUNTS=/pfs, srun true")
        .ok()
        .says("[bad-mount-list]");
    srun("--container-mounts=/pfs, true").exits(1).says("[bad-mount-list]");
    alice.run("PYXIS_CONTAINER_IMAGE=/pfs/gone.sqsh srun true").exits(1).says("[missing-image]");
    alice
        .run("PYXIS_CONTAINER_IMAGE=/pfs/gone.sqsh sbatch --export=NONE --wrap true")
        .ok()
        .never_says("sstage");
    alice
        .try_sbatch("", "#SBATCH --container-image=/pfs/imag.sqsh")
        .exits(1)
        .says("[missing-image]");
    alice
        .try_sbatch("", "#SBATCH --container-image=reg#team/img")
        .ok()
        .says(":2: sbatch takes the #");
}

#[test]
fn a_scripts_body_only_warns_and_is_never_run() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    alice.write(
        "job.sh",
        "#!/bin/bash\nX=$(touch ran)\nOUT=${1:-/common}/run\nsrun t --output_dir \"$OUT\"\n",
    );
    alice.run("sbatch --hold job.sh").ok().says("warning: job.sh:4: --output_dir /common/run");
    alice.run("sbatch --hold <job.sh").ok().says("job.sh:4");
    alice.run("sbatch --hold job.sh /pfs/alice").ok().never_says("sstage");
    alice.run("sbatch --hold --wrap 'cp a /common'").ok().says("--wrap:1: cp to /common");
    alice
        .run("yes '# filler' | head -c 2M >>job.sh; sbatch --hold job.sh")
        .ok()
        .says("larger than 1.0 MiB");
    alice.run("test ! -e ran").ok();
}

#[test]
fn a_scripts_warnings_follow_the_jobs_id_unless_that_would_hide_either() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    alice.run("sbatch --hold --wrap 'cp a /common' 2>said").ok().never_says("sstage");
    alice.run("cat said").ok().says("cp to /common");
    alice.run("sbatch --hold --wrap 'cp a /common' >&-").ok().says("cp to /common");
    alice.run(r#"script -qec "sbatch --hold --wrap 'cp a /common'" /dev/null >terminal"#).ok();
    alice.run("head -1 terminal").ok().says("Submitted batch job");
    alice.run("cat terminal").ok().says("cp to /common");

    let last = alice.run("sbatch --hold --wrap 'cp a /common' 2>&1 | tee both | tail -1").ok();
    last.says("Submitted batch job").never_says("sstage");
    alice.run("cat both").ok().says("cp to /common");
    let waiting = "sbatch --hold --wait --wrap 'cp a /common' 2>said";
    alice
        .run(&format!("({waiting} | {{ read -r id; cat said; scancel ${{id##* }}; }}) || true"))
        .says("cp to /common");
    let refused = alice.run("sbatch -o /common/log --wrap 'cp a /common'").exits(1);
    refused.says("error: --output=/common/log").says("warning: --wrap:1: cp to /common");
}

#[test]
fn a_source_that_is_sure_to_be_missing_or_closed_is_refused() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    cluster.user("bob").run("mkdir -m 700 private; touch private/a secret; chmod 600 secret").ok();
    let stage = |options: &str| alice.try_sbatch(&format!("--stage-to-scratch={options}"), "true");
    stage("/common/mnsit").exits(1).says("did you mean --stage-to-scratch=/common/mnist?");
    stage("'/common/*.tar'").exits(1).says("nothing matches");
    for closed in ["/pfs/bob/private", "/pfs/bob/private/a", "/pfs/bob/secret"] {
        stage(closed).exits(1).says("you may not read");
    }
    alice
        .run("srun --container-image=/pfs/bob/secret true")
        .exits(1)
        .says("you may not read the image");
    alice
        .run("srun --container-image=/pfs/image.sqsh --container-mounts=/pfs/bob/private true")
        .exits(1)
        .says("you may not read the mount");

    cluster.node("n1").run("touch /tmp/only-here").ok();
    alice.run("srun -w n1 --stage-to-scratch=/tmp/only-here true").ok().never_says("warning");
    let first = alice.sbatch("--hold", "true").id;
    stage(&format!("later -d afterok:{first}")).ok().says("warning: ").says("--dependency");
}

#[test]
fn a_log_or_a_dest_is_refused_where_no_job_of_the_user_could_write() {
    let cluster = with_pyxis().start();
    let (alice, bob) = (cluster.alice(), cluster.user("bob"));
    bob.run("mkdir -m 700 private; touch log; touch open.log; chmod 666 open.log").ok();
    for command in [
        "sbatch -o /pfs/bob/x.log --wrap true",
        "sbatch -e /pfs/bob/log --wrap true",
        "sbatch -o /pfs/bob/private/%j/out --wrap true",
        "cd /pfs/bob; sbatch --wrap true",
        "srun -o /pfs/bob/new/out true",
        "sbatch --stage-out=out:/pfs/bob/results-%j/ --wrap true",
        "salloc --stage-out=out:/pfs/bob/open.log true",
        "srun true --output_dir /pfs/bob/run",
    ] {
        alice
            .run(command)
            .exits(1)
            .says("[unwritable-path]")
            .says("/pfs/alice/")
            .never_says("warning");
    }
    alice
        .run("mkdir -m 500 shut; sbatch -o shut/log --wrap true")
        .exits(1)
        .says("chmod u+wx /pfs/alice/shut");

    cluster
        .root()
        .run("install -d -g curators -m 775 /pfs/bob/team; install -d -o alice /pfs/bob/n1")
        .ok();
    for options in [
        "-o /pfs/bob/team/log",
        "-o /pfs/bob/%N.log",
        "-o /pfs/bob/x.log --begin=now+1hour",
        "-o /etc/x.log",
        "--stage-out=out:/pfs/bob",
        "--stage-out=out:shut/out",
    ] {
        alice.try_sbatch(options, "true").ok().says("warning: ").says("[unwritable-path]");
    }
    alice.try_sbatch("", "date >/pfs/bob/stamp").ok().says("[unwritable-path]");

    bob.run("mkdir granted; setfacl -m u:alice:rwx granted").ok();
    for log in ["open.log", "granted/log", "%N/log"] {
        let submitted =
            alice.run(&format!("sbatch --wait -w n1 -o /pfs/bob/{log} --wrap 'echo ran'"));
        submitted.ok().never_says("unwritable");
    }
    bob.run("cat open.log granted/log n1/log").ok().stdout_is("ran\nran\nran\n");
    cluster.user("carol").try_sbatch("-o /pfs/bob/team/log", "true").ok().never_says("sstage");
    let script = "chmod u+w shut; date >shut/stamp; mkdir -p /pfs/bob";
    alice.try_sbatch("--hold", script).ok().never_says("sstage");
}

#[test]
fn a_directive_may_spell_scratch_with_its_variable() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = "#SBATCH --stage-out=$SSTAGE_DIR/out:res\nmkdir $SSTAGE_DIR/out; echo hi >$SSTAGE_DIR/out/a";
    alice.try_sbatch("--test-only", script).ok().never_says("sstage");
    alice.sbatch("", script).wait().completed();
    assert_eq!(alice.read("res/a"), "hi\n");
}

#[test]
fn an_index_in_scratch_is_pointed_out_only_on_several_nodes() {
    let cluster = Cluster::start();
    let alice = cluster.alice();
    let script = "srun true --data-cache-path $SSTAGE_DIR/index";
    alice.try_sbatch("--hold -N2", script).ok().says("[node-local-index]");
    alice.try_sbatch("--hold", script).ok().never_says("sstage");
    alice.sbatch("-N2", script).wait().completed().says("[node-local-index]");
    alice
        .sbatch("-N2", &script.replace("srun", "srun -N1 -n1"))
        .wait()
        .completed()
        .never_says("sstage");
}

#[test]
fn good_jobs_pass_in_silence() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    let script = "#SBATCH --container-mounts=/pfs/alice/out:/common
        mkdir out; cp -r /common/mnist $TMPDIR; mkdir -p /common/mnist
        srun --container-image=/pfs/image.sqsh true --save /common/run
        srun true -o /common/x";
    alice.try_sbatch("--test-only", script).ok().never_says("sstage");
    alice.sbatch("", script).wait().completed().never_says("sstage");
    alice
        .run("cd /common; sbatch -o none --wrap true; srun true; salloc true")
        .ok()
        .never_says("sstage");
    let said = alice.try_sbatch("--hold -o new/%j.out", "true").ok().output();
    assert_eq!(
        said.contains("[missing-log-directory]"),
        cluster.slurm_release() < (23, 2),
        "{said}"
    );
}

#[test]
fn a_nearly_full_volume_is_pointed_out() {
    let cluster = with_pyxis().start();
    cluster.root().run("mkdir /pfs/small; mount -t tmpfs -o size=1M tmpfs /pfs/small").ok();
    let submit = "sbatch --hold -o /pfs/small/log --wrap true";
    cluster.alice().run(submit).ok().never_says("sstage");
    cluster
        .alice()
        .run(&format!("head -c 1020K /dev/zero >/pfs/small/a; {submit}"))
        .ok()
        .says("only 4.0 KiB of 1.0 MiB free [volume-nearly-full]");
}

#[test]
fn checks_that_hang_or_crash_let_the_job_through() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    let volume = cluster.mount_slowfs("/pfs", "/slow", "");
    volume.signal("STOP");
    alice.try_sbatch("--hold -o /slow/log", "true").ok().says("the storage checks gave up");
    alice.try_sbatch("--hold", "true").ok().never_says("sstage");
    alice.try_sbatch("-o /common/log", "touch /slow/a").exits(1).says("[write-to-read-only]");
    volume.signal("CONT");

    cluster.root().run("rm /usr/bin/sstage; printf '#!/bin/sh\\nkill -SEGV $$' | install /dev/stdin /usr/bin/sstage").ok();
    alice.try_sbatch("--hold -o /common/log", "true").ok().says("gave up").says("SIGSEGV");
    alice.try_sbatch("--hold --storage-checks=off", "true").ok().never_says("sstage");
}
