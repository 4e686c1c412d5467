//! Scratch in containers: through a stand-in for pyxis, and the real Apptainer.

use crate::checks::with_pyxis;
use crate::cluster::{Builder, Cluster};

/// Where tools/conda.sh installs it.
const APPTAINER: &str = "/var/cache/sstage/apptainer";

/// With `apptainer`, and an image at /pfs/image that has `sh`, `cat`, `mktemp` and no home.
pub fn with_apptainer() -> Builder {
    assert!(std::path::Path::new(APPTAINER).exists(), "run `tools/setup.sh apptainer` first");
    Cluster::builder().setting("LAB", APPTAINER).setup(&format!(
        r#"mkdir -p {APPTAINER}; mount --bind /lab {APPTAINER}
        printf '#!/bin/sh\nverb=$1; shift; [ $verb = build ] || set -- --userns --no-home --no-mount cwd --pwd / "$@"
            exec {APPTAINER}/bin/apptainer $verb "$@"' |
            install /dev/stdin /usr/local/bin/apptainer
        mkdir -p /pfs/image/{{etc,tmp,var/tmp}}; cp /etc/{{passwd,group}} /pfs/image/etc
        cp --parents -L /bin/{{sh,cat,mktemp}} $(ldd /bin/{{sh,cat,mktemp}} | grep -o '/.*\.so[.0-9]*' | sort -u) /pfs/image
        mkdir -m 777 /common/a /common/b; echo in-a >/common/a/file; echo in-b >/common/b/file"#
    ))
}

#[test]
fn apptainer_sees_scratch_beside_the_users_own_binds() {
    let cluster = with_apptainer().start();
    let alice = cluster.alice();
    let look = "apptainer exec /pfs/image sh -ec 'cat $SSTAGE_DIR/a/file /b/file; mktemp'";
    for name in ["APPTAINER_BIND", "SINGULARITY_BIND", "APPTAINER_BINDPATH"] {
        let bind = format!("export {name}=/common/b:/b");
        let before = alice.run(&format!("{bind}; srun --stage-to-scratch=/common/a {look}"));
        before.ok().says("in-a\nin-b\n/scratch/").never_says("WARNING");
        let within =
            alice.sbatch("--stage-to-scratch=/common/a", &format!("{bind}; {look}; srun {look}"));
        within.wait().completed().says("in-a\nin-b\n/scratch/").never_says("WARNING");
    }
}

#[test]
fn a_nested_job_does_not_bind_the_scratch_of_the_job_that_submitted_it() {
    let cluster = with_apptainer().start();
    let alice = cluster.alice();
    for bind in ["", "--export=ALL,APPTAINER_BIND=/common/a"] {
        let nested =
            "sbatch --parsable -d afterok:$SLURM_JOB_ID --wrap 'apptainer exec /pfs/image mktemp'";
        let inner = alice.sbatch(bind, nested).wait().completed().output.trim().parse().unwrap();
        alice.job(inner).wait().completed().says(&format!("/scratch/{inner}/"));
    }
}

#[test]
fn a_site_without_pyxis_can_offer_container_mounts_for_apptainer() {
    let cluster = with_apptainer().start();
    let alice = cluster.alice();
    alice.run("srun --container-mounts=/common true").fails().says("unrecognized option");
    cluster
        .configure("containers.offer_mounts = true\nvolume = [{ path = '/common', kind = 'sfs' }]");

    let script = "#SBATCH --container-mounts=./a:/a:ro,/common/b:/b
        look='cat /a/file /b/file; mktemp; echo >/b/new; ! echo >/a/new'
        apptainer exec /pfs/image sh -ec \"$look\"
        srun apptainer exec /pfs/image sh -ec \"$look\"
        srun --container-mounts=/common/b:/a apptainer exec /pfs/image sh -ec 'cat /a/file; test ! -e /b'";
    let job = alice.sbatch("--chdir=/common", script).wait();
    job.completed()
        .says("in-a\nin-b\n/scratch/")
        .says("Read-only")
        .never_says("WARNING")
        .never_says("sstage");

    let srun = |list: &str| {
        alice.run(&format!("srun --container-mounts={list} apptainer exec /pfs/image cat"))
    };
    srun("/common/c:/a").exits(1).says("[missing-mount-source]");
    srun("/common/a:ro").exits(1).says("write /common/a:/common/a:ro");
    srun("/common/a:/a:readonly").ok().says("[unknown-mount-flag]");
}

#[test]
fn no_variable_points_at_scratch_in_a_container_that_lacks_it() {
    let cluster = with_pyxis().start();
    let alice = cluster.alice();
    let srun = "srun -w n1 --container-image=/pfs/image.sqsh";
    let count = "sh -c 'env | grep -c ^[A-Z_]*DIR=/scratch/ || :'";
    alice.run(&format!("{srun} {count}")).ok().stdout_is("0").never_says("sstage");
    alice
        .run(&format!("{srun} --stage-to-scratch=/common/mnist {count}"))
        .ok()
        .stdout_is("0")
        .says("enroot hook");
    alice.run(&format!("PYXIS_CONTAINER_NAME=c srun {count}")).ok().stdout_is("0");
    alice.run(&format!("{srun} --container-mounts=/scratch {count}")).ok().stdout_is("3");
    alice.run(&format!("TMPDIR=/tmp {srun} printenv TMPDIR")).ok().stdout_is("/tmp");

    let install = "mkdir -p /etc/enroot/hooks.d; ln -s /usr/share/sstage/enroot-hook.sh /etc/enroot/hooks.d/50-sstage.sh";
    cluster.root().run(install).ok();
    alice.run(&format!("{srun} {count}")).ok().stdout_is("3");
    let hook =
        "export ENROOT_MOUNTS=$TMPDIR/fstab; /etc/enroot/hooks.d/50-sstage.sh; cat $ENROOT_MOUNTS";
    let ended = alice.sbatch("--container-image=/pfs/image.sqsh", hook).wait().completed();
    assert_eq!(
        ended.output,
        format!("/scratch/{0} /scratch/{0} none x-create=dir,rbind\n", ended.id)
    );
    alice.run("ENROOT_MOUNTS=/dev/stdout /etc/enroot/hooks.d/50-sstage.sh").ok().stdout_is("");
}

#[test]
fn a_staged_path_is_whole_before_pyxis_looks_for_it() {
    let cluster = with_pyxis().start();
    cluster.mount_slowfs("/pfs", "/slow", "delay_us=50000");
    let script = "srun --stage-to-scratch=/slow/image.sqsh,/common/mnist \
        --container-image=$SSTAGE_DIR/image.sqsh --container-mounts=$SSTAGE_DIR/mnist:/data echo started";
    cluster
        .alice()
        .sbatch("--nodes=2", script)
        .wait()
        .completed()
        .says("started")
        .never_says("warning");
}

#[test]
fn cached_data_is_in_the_container_and_read_only_there() {
    let cluster = with_apptainer().start();
    let look = "apptainer exec /pfs/image sh -c 'cat $SSTAGE_DIR/a/file; echo >$SSTAGE_DIR/a/file'";
    let ran = cluster.alice().run(&format!("srun --stage-to-scratch=/common/a::cache {look}"));
    ran.fails().says("Read-only file system").stdout_is("in-a");
    cluster.assert_clean();
}

#[test]
fn a_dataset_is_read_only_in_a_container_too() {
    let cluster =
        with_apptainer().config("[[volume]]\npath = '/common/a'\nkind = 'dataset'").start();
    let look = "apptainer exec -B /common/a:/a:rw,/common/b:/b /pfs/image sh -c 'echo >/b/new; cat /a/file; echo >/a/new'";
    let ran = cluster.alice().run(&format!("srun {look}"));
    ran.fails().says("/a/new: Read-only file system").stdout_is("in-a");
    cluster.alice().run("ls /common/*/new").stdout_is("/common/b/new");
}

/// Alice has a sandbox of her own, and a recipe whose `%post` needs a TMPDIR that exists.
fn with_sandbox_and_recipe(builder: Builder) -> Cluster {
    let cluster = builder.start();
    cluster.alice().run("cp -r /pfs/image box; mkdir box/{dev,proc,sys}").ok();
    let recipe = "Bootstrap: localimage\nFrom: /pfs/alice/box\n%post\nmktemp\necho built >/mark\n";
    cluster.alice().write("box.def", recipe);
    cluster
}

#[test]
fn a_job_can_write_to_a_sandbox() {
    let cluster = with_sandbox_and_recipe(with_apptainer());
    let alice = cluster.alice();
    let write = "box sh -ec 'echo >/new; mktemp'";
    for start in ["srun", "APPTAINER_BIND=/common/a:/var/tmp srun", "srun env A=b"] {
        alice.run(&format!("{start} apptainer exec --writable {write}")).ok().says("/tmp/tmp.");
    }
    alice.run(&format!("APPTAINER_WRITABLE=1 srun apptainer exec {write}")).ok();
    let script = format!(
        "apptainer exec -B /common/a:/var/tmp \\\n -w {write}
        srun bash -c \"apptainer exec -w {write}\"
        echo the job keeps $TMPDIR"
    );
    alice.sbatch("", &script).wait().completed().says("the job keeps /scratch/");
    let in_dash = format!("sbatch --wait --wrap \"apptainer exec --writable {write}\"");
    alice.run(&in_dash).ok();
}

#[test]
fn a_job_can_build_an_image_and_then_use_scratch_in_it() {
    let cluster = with_sandbox_and_recipe(with_apptainer());
    let alice = cluster.alice();
    alice.run("srun apptainer build --sandbox first box.def; cat first/mark").ok().says("built");

    let script = "apptainer build --sandbox $SLURM_TMPDIR/new box.def
        look='cat /mark $SSTAGE_DIR/a/file; mktemp'
        apptainer exec $SLURM_TMPDIR/new sh -ec \"$look\" build -w >direct
        srun apptainer exec $SLURM_TMPDIR/new sh -ec \"$look\" >step";
    alice.sbatch("--stage-to-scratch=/common/a", script).wait().completed();
    for output in ["direct", "step"] {
        alice.run(&format!("cat {output}")).says("built\nin-a\n/scratch/");
    }
}

#[test]
fn what_only_looks_like_writing_keeps_scratch() {
    let cluster = with_apptainer().start();
    let script = "# apptainer build image.sif image.def
        echo 'first run apptainer build image.sif image.def'
        true || apptainer exec --writable-tmpfs /pfs/image cat
        true || apptainer build image.sif docker://debian
        env apptainer exec /pfs/image sh -ec mktemp build -w";
    cluster.alice().sbatch("", script).wait().completed().says("\n/scratch/");
}

#[test]
fn the_documented_line_lets_a_hidden_command_write() {
    let cluster = with_sandbox_and_recipe(with_apptainer());
    let alice = cluster.alice();
    let docs = include_str!("../../docs/containers.md");
    let way_out = docs.lines().find(|line| line.starts_with("unset ")).unwrap_or_default();
    alice.write("hidden.sh", "apptainer exec --writable box mktemp");
    alice.run("srun sh hidden.sh").fails().says("doesn't exist in container");
    for options in ["", "--export=ALL,APPTAINER_BIND=/common/a:/var/tmp"] {
        let script = format!("{way_out}\nsh hidden.sh");
        alice.sbatch(options, &script).wait().completed().says("/tmp/tmp.");
    }
}

#[test]
fn a_bind_path_of_the_site_takes_the_place_of_ours() {
    let conf = "etc/apptainer/apptainer.conf";
    let site = format!(
        "install -D -m 644 {APPTAINER}/{conf} /{conf}; mount --bind {{,{APPTAINER}}}/{conf}"
    );
    let cluster = with_sandbox_and_recipe(with_apptainer().setup(&site));
    let (alice, n1) = (cluster.alice(), cluster.node("n1"));
    let line = "bind path = /scratch";
    n1.run("sstage doctor").ok().says(&format!("add `{line}` to /{conf}"));
    n1.run(&format!("echo '{line}' >>/{conf}; sstage doctor")).ok().never_says("add `bind path");

    alice.write("hidden.sh", "apptainer exec --writable box sh -c 'echo >/new'");
    let look = "box cat $SSTAGE_DIR/a/file";
    let script = format!("sh hidden.sh; apptainer exec {look}");
    let options = "--stage-to-scratch=/common/a::cache";
    alice.sbatch(options, &script).wait().completed().says("in-a");
    alice.run("srun apptainer exec --writable box mktemp").ok();
    // Apptainer leaves out every `bind path` under these.
    for option in ["--contain", "-C"] {
        let script = format!("apptainer exec {option} {look}");
        alice.sbatch(options, &script).wait().completed().says("in-a");
    }
}

#[test]
fn apptainer_sees_an_image_and_the_switch_to_the_local_copy() {
    let cluster = with_apptainer().start();
    let (alice, slow) = (cluster.alice(), crate::slow::Slow::gated(&cluster));
    alice.run("mkdir packed; echo in-image >packed/file; sstage pack packed packed.sqsh").ok();
    cluster.root().run("cp --parents -L /bin/sleep /pfs/image").ok();
    // Once the source has changed, only the local copy still says "first".
    let look = "cat $SSTAGE_DIR/packed/file /data/a; echo waiting; until test -e /b/go; do sleep 0.1; done; cat /data/a $SSTAGE_DIR/set/a";
    let script =
        format!("apptainer exec -B /common/b:/b,$SSTAGE_DIR/set:/data /pfs/image sh -ec '{look}'");
    let job = alice.sbatch("--stage-to-scratch=/slow/set::background,packed.sqsh::mount", &script);
    job.wait_for("in-image\nfirst\nwaiting");
    slow.release();
    job.wait_for("now reads set");
    alice.run("echo changed >data/set/a; touch /common/b/go").ok();
    job.wait().completed().says("first\nfirst");
    cluster.assert_clean();
}

#[test]
fn sync_works_in_a_container_that_sees_no_dest() {
    let cluster = with_apptainer()
        .setup("cp --parents -L /usr/bin/sstage $(ldd /usr/bin/sstage | grep -o '/.*\\.so[.0-9]*') /pfs/image")
        .start();
    let inside =
        "test ! -e /pfs/alice; echo weights >$SSTAGE_DIR/ckpt/last.pt; /usr/bin/sstage sync";
    let script = format!("srun apptainer exec /pfs/image sh -ec '{inside}'; cat run/last.pt");
    cluster
        .alice()
        .sbatch("--stage-out=ckpt:run:resume", &script)
        .wait()
        .completed()
        .says("\nweights");
    cluster.assert_clean();
}
