//! Each recipe of docs/recipes.md, taken from the page, does what the page says.
//!
//! Those that need more than Slurm are in modules whose names give them to that target of make.

use crate::cluster::{Builder, Cluster, Job, quoted};
use crate::docs::{Example, RECIPES, examples, read};

/// All the blocks under a heading.
#[track_caller]
fn recipe<const BLOCKS: usize>(heading: &str) -> [Example; BLOCKS] {
    let page = read(RECIPES);
    let section = page.split("\n## ").find(|section| section.lines().next() == Some(heading));
    let section = section.expect("the page has that heading");
    assert_eq!(section.matches("\n```").count(), 2 * BLOCKS, "a block has no test");
    examples(section).try_into().ok().expect("each block is a job script or has a mark")
}

/// Starts it with the data and the programs that the page names.
#[track_caller]
fn site(builder: Builder) -> Cluster {
    let data = quoted(include_str!("../fixtures/recipes-site.sh"));
    let cluster = builder.setup(&format!("bash -c {data}")).start();
    for program in ["train.py", "evaluate.py"] {
        cluster.alice().write(program, include_str!("../fixtures/recipe_program.py"));
    }
    cluster
}

/// What the program says when it has read the whole dataset from a job's scratch.
fn flowers_of(job: u32) -> String {
    format!("read /scratch/{job}/flowers: red yellow\n")
}

fn score(rate: &str) -> String {
    format!("scored at the rate {rate}\n")
}

/// Waits for a job that read the dataset and wrote a score, which must then be in `dest`.
#[track_caller]
fn scores(cluster: &Cluster, job: &Job, dest: &str) {
    job.wait().completed().says(&flowers_of(job.id)).never_says("warning");
    assert_eq!(cluster.alice().read(&format!("{dest}/score.txt")), score("0.1"));
    cluster.assert_clean();
}

#[test]
fn every_recipe_has_a_test() {
    let (page, tests) = (read(RECIPES), include_str!("recipes.rs"));
    for heading in page.lines().filter_map(|line| line.strip_prefix("## ")) {
        assert!(tests.contains(&format!("recipe({heading:?})")), "{heading} has no test");
    }
}

#[test]
fn both_nodes_read_the_dataset_from_scratch() {
    let [script] = recipe("Stage a dataset");
    let cluster = site(Cluster::builder());
    let ended = script.submit(&cluster, "").wait().completed().never_says("warning");
    ended.says(&format!("n1 {}", flowers_of(1))).says(&format!("n2 {}", flowers_of(1)));
    cluster.assert_clean();
}

/// Waits until the run holds its newest three saves and the final model, which has had each step once.
#[track_caller]
fn is_trained_and_pruned(cluster: &Cluster) {
    let alice = cluster.alice();
    assert_eq!(alice.read("runs/flowers/final/weights.pt"), "12345");
    alice.eventually(
        "ls runs/flowers | xargs | grep -x 'checkpoint-3 checkpoint-4 checkpoint-5 final'",
    );
}

#[test]
fn a_preempted_run_resumes_on_another_node() {
    let [script] = recipe("Train, be pre-empted and resume");
    let cluster = site(Cluster::builder().slurm_conf(
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
         PartitionName=main Nodes=ALL Default=YES\nPartitionName=urgent Nodes=ALL PriorityTier=2",
    ));
    let alice = cluster.alice();
    alice.run("touch pause-before-3").ok();
    let job = script.submit(&cluster, "");
    alice.eventually("test -d runs/flowers/checkpoint-2");

    let first = job.field("BatchHost");
    let urgent = cluster.user("bob").sbatch(&format!("-p urgent -w {first} -c 16"), "sleep 1000");
    urgent.wait_until_running();
    alice.run("rm pause-before-3").ok();
    let ended = job.start_again().wait().completed().says("PREEMPTION").says(&flowers_of(1));
    let second = job.field("BatchHost");
    assert_ne!(first, second);
    ended.says(&format!("{first} starts at step 0")).says(&format!("{second} starts at step 2"));
    is_trained_and_pruned(&cluster);
    urgent.cancel();
    cluster.assert_clean();
}

#[test]
fn the_evaluation_gets_the_model_that_the_training_made() {
    let [training] = recipe("Train, be pre-empted and resume");
    let [evaluation, submit_both] = recipe("Evaluate afterwards");
    let cluster = site(crate::prune::controller().setup(crate::prune::RULE));
    let alice = cluster.alice();
    training.save(&cluster);
    evaluation.save(&cluster);
    alice.run("touch pause-before-1").ok();
    submit_both.paste(&cluster).ok().says("runs/flowers/final does not exist");
    alice.run("rm pause-before-1").ok();
    alice.job(2).wait().completed().says("read /scratch/2/model: 12345\n");
    is_trained_and_pruned(&cluster);
    scores(&cluster, &alice.job(2), "scores/2");
}

#[test]
fn a_sweep_reads_the_dataset_once_a_node_and_keeps_each_result() {
    let [script] = recipe("Run a sweep");
    let cluster = site(Cluster::builder().nodes(1));
    let alice = cluster.alice();
    script.submit(&cluster, "").wait();
    cluster.assert_clean();
    for (task, rate) in ["0.1", "0.03", "0.01", "0.003"].into_iter().enumerate() {
        assert_eq!(alice.read(&format!("sweep/{task}/score.txt")), score(rate));
    }
    let logs = alice.run("cat slurm-1_*.out").ok().stdout;
    assert!((1..=4).all(|job| logs.contains(&flowers_of(job))), "{logs}");
    assert_eq!(logs.matches("from the cache, read 0 B").count(), 3, "{logs}");
}

#[test]
fn an_interactive_session_has_the_data_and_its_results_arrive() {
    let [start, at_the_prompt] = recipe("Work interactively");
    let cluster = site(Cluster::builder());
    let alice = cluster.alice();
    alice.run("mkfifo keyboard").ok();
    let terminal =
        alice.spawn(&format!("script -qec {} /dev/null <>keyboard", quoted(&start.script)));
    terminal.wait_for("alice@n1");
    // Until the copy is whole, the directory is the source.
    cluster.logs("n1", "staged 2 files");
    alice.write("keyboard", &at_the_prompt.script);
    terminal.wait().ok().says("n1 read /scratch/").says("flowers: red yellow");
    cluster.assert_clean();
    assert_eq!(alice.read("sessions/1/score.txt"), score("0.1"));
}

#[test]
fn python_imports_from_the_copy_of_its_environment() {
    let [script] = recipe("Stage a Python environment");
    let cluster = site(Cluster::builder());
    let alice = cluster.alice();
    alice.run("python3 -m venv --without-pip venv").ok();
    for package in ["first", "added_later"] {
        let install = format!("cd venv/lib/*/site-packages; echo 'print(__file__)' >{package}.py");
        alice.run(&install).ok();
        alice.write("train.py", &format!("import {package}"));
        let job = script.submit(&cluster, "-w n1");
        let ended = job.wait().completed().says(&format!("\n/scratch/{}/venv/lib/", job.id));
        ended.says(&format!("/site-packages/{package}.py")).says("is a Python environment");
    }
    cluster.assert_clean();
}

#[test]
fn small_files_are_staged_as_one_image_and_read_as_a_directory() {
    let [pack, script] = recipe("Stage millions of small files");
    let cluster = site(Cluster::builder());
    pack.paste(&cluster).ok().says("packed 2 files");
    let ended = script.submit(&cluster, "").wait().completed();
    // An image that could not be mounted is unpacked, with a warning.
    ended.says("staged 1 file,").says(&flowers_of(2)).never_says("warning");
    cluster.assert_clean();
}

#[test]
fn each_shard_is_read_on_exactly_one_node() {
    let [script] = recipe("Divide shards among nodes");
    let cluster = site(Cluster::builder().nodes(4));
    let ended = script.submit(&cluster, "").wait().completed();
    let shares =
        ended.output.lines().filter_map(|line| line.split_once(" read /scratch/1/shards: "));
    let shares: Vec<Vec<&str>> = shares.map(|(_, share)| share.split(' ').collect()).collect();
    assert!(shares.iter().all(|share| share.len() == 2), "{ended}");
    let mut shards = shares.concat();
    shards.sort_unstable();
    assert_eq!(shards, (0..8).map(|number| format!("shard{number}")).collect::<Vec<_>>());
    cluster.assert_clean();
}

/// Nextflow itself is not run. Its Slurm executor writes `clusterOptions` as the last directive of a
/// script, which it submits from the task's own directory.
#[test]
fn the_job_script_that_nextflow_would_write_reads_from_scratch() {
    let [workflow] = recipe("Nextflow");
    let between = |from, to| workflow.script.split_once(from).unwrap().1.split_once(to).unwrap().0;
    let options = between("clusterOptions '", "'");
    let task = between(r#"""""#, r#"""""#).replace("${projectDir}", "/pfs/alice");
    assert_eq!(task.matches('$').count(), task.matches(r"\$").count(), "Groovy would expand it");

    let cluster = site(Cluster::builder());
    let (alice, dir) = (cluster.alice(), "/pfs/alice/work/ab/cdef");
    alice.run(&format!("mkdir -p {dir}")).ok();
    alice.write(&format!("{dir}/.command.sh"), &task.replace(r"\$", "$"));
    let directives = [
        "-J nf-train",
        &format!("-o {dir}/.command.log"),
        "--no-requeue",
        "--signal B:USR2@30",
        options,
    ];
    let directives = directives.map(|directive| format!("#SBATCH {directive}\n")).concat();
    let launcher = format!("#!/bin/bash\n{directives}/bin/bash -ue {dir}/.command.sh\n");
    alice.write(&format!("{dir}/.command.run"), &launcher);
    alice.run(&format!("cd {dir}; sbatch .command.run")).ok().never_says("sstage");
    scores(&cluster, &alice.job(1), &format!("{dir}/out"));
}

mod objects {
    use super::*;

    #[test]
    fn a_job_reads_a_bucket_and_a_model_and_uploads_its_results() {
        let [script] = recipe("Use a bucket and a Hub model");
        let cluster = site(Cluster::builder().with_s3());
        let alice = cluster.alice();
        alice.write("hub.py", include_str!("../fixtures/moving_hub.py"));
        alice.run("setsid python3 hub.py 8400 &>hub.log &").ok();
        alice.run("sstage copy /datasets/flowers s3://private/flowers").ok();
        alice.eventually(": </dev/tcp/127.0.0.1/8400");

        // The submit host looks at the Hub too, so the variable is set for sbatch itself.
        alice.write("job.sbatch", &script.script);
        alice.run("HF_ENDPOINT=http://127.0.0.1:8400 sbatch job.sbatch").ok().never_says("sstage");
        let ended = alice.job(1).wait().completed().never_says("warning");
        for node in ["n1", "n2"] {
            // The one file of this Hub's models holds a commit's number, which is padded with zeros.
            for line in [flowers_of(1).as_str(), "read /scratch/1/model: 00000000"] {
                assert!(ended.output.contains(&format!("{node} {line}")), "{ended}");
            }
        }
        alice.run("sstage copy s3://private/runs/1 back").ok();
        assert_eq!(alice.read("back/score.txt"), score("0.1"));
        cluster.assert_clean();
    }
}

mod containers {
    use super::*;

    /// The image has no Python.
    const TRAIN: &str = r#"#!/bin/sh -e
        test ! -e /datasets
        echo "read $2:" $(cat "$2"/*/*)
        mkdir "$4"
        echo "scored at the rate 0.1" >"$4/score.txt""#;

    #[test]
    fn a_staged_image_reads_staged_data() {
        let [script] = recipe("Run in a container");
        let cluster = site(crate::containers::with_apptainer());
        cluster.root().write("/pfs/image/bin/train", TRAIN);
        let libraries = r"$(ldd /bin/mkdir | grep -o '/.*\.so[.0-9]*')";
        let finish = format!("cp --parents -L /bin/mkdir {libraries} /pfs/image");
        cluster.root().run(&format!("{finish}; chmod +x /pfs/image/bin/train")).ok();
        cluster.alice().run("apptainer build app.sif /pfs/image").ok();
        scores(&cluster, &script.submit(&cluster, ""), "runs/1");
    }
}

mod workflows {
    use std::path::PathBuf;
    use std::sync::LazyLock;

    use super::*;
    use crate::cluster::make;

    /// What tools/workflows.sh has fetched.
    static TOOLS: LazyLock<PathBuf> = LazyLock::new(|| make("workflows-build").join("workflows"));

    fn with_tools() -> Builder {
        Cluster::builder().setting("LAB", TOOLS.to_str().unwrap()).setup(
            r#"if [ -d /lab/debian/usr ]; then cp -r /lab/debian/usr/. /usr; ldconfig; fi
            mkdir -p /usr/lib/python3/dist-packages
            mount --bind /lab/python /usr/lib/python3/dist-packages
            sed '1c #!/usr/bin/python3' /lab/python/bin/snakemake | install /dev/stdin /usr/local/bin/snakemake"#,
        )
    }

    #[test]
    fn a_rule_of_snakemake_reads_from_scratch() {
        let [snakefile, command] = recipe("Snakemake");
        let cluster = site(with_tools());
        let alice = cluster.alice();
        snakefile.save(&cluster);
        // This cluster has no accounting, and the test should not wait 40 s for the first look.
        alice.run("mkdir -p profiles/default").ok();
        alice.write(
            "profiles/default/config.yaml",
            "slurm-status-command: squeue\nslurm-init-seconds-before-status-checks: 1\n\
             seconds-between-status-checks: 1\nslurm-keep-successful-logs: true\n",
        );
        command.paste(&cluster).ok();
        scores(&cluster, &alice.job(1), "runs/snakemake");
    }

    #[test]
    fn the_functions_of_submitit_read_from_scratch_and_their_results_arrive() {
        let [program, command] = recipe("submitit");
        let cluster = site(with_tools());
        let alice = cluster.alice();
        program.save(&cluster);
        command.paste(&cluster).ok();
        cluster.assert_clean();
        alice.run("cat logs/*.out").ok().says(&flowers_of(1)).says(&flowers_of(2));
        assert_eq!(alice.read("sweep/0/score.txt"), score("0.1"));
        assert_eq!(alice.read("sweep/1/score.txt"), score("0.01"));
    }

    #[test]
    fn a_job_from_slurmrestd_stages_in_its_step_and_not_by_directives() {
        let [script, mut request] = recipe("The REST API");
        let cluster = site(with_tools());
        let alice = cluster.alice();
        let (mut plugin, mut version) = ("slurmctld", "v0.0.40");
        if cluster.slurm_release() < (23, 2) {
            (plugin, version) = ("v0.0.38", "v0.0.38");
            request.script = request.script.replace(r#"["PATH=$PATH"]"#, r#"{"PATH": "$PATH"}"#);
        }
        // Debian's Slurm cannot make tokens, so alice has a slurmrestd of her own, on a socket.
        let server = format!("slurmrestd -a rest_auth/local -s openapi/{plugin} unix:$HOME/rest");
        alice.run(&format!("setsid {server} &>rest.log &")).ok();
        alice.write(".curlrc", "unix-socket = /pfs/alice/rest\n");
        alice.eventually(&format!("cat rest.log; curl -sS http://localhost/slurm/{version}/ping"));
        let api = format!("SLURM_API=http://localhost/slurm/{version} SLURM_JWT=");
        request.script = format!("{api}\n{}", request.script);
        script.save(&cluster);
        request.paste(&cluster).ok().says(r#""job_id": 1"#);
        scores(&cluster, &alice.job(1), "runs/1");

        let by_directive = r"#SBATCH --stage-to-scratch=/datasets/flowers\nls /scratch/2/flowers";
        request.script = request.script.replace("bash job.sh", by_directive);
        request.paste(&cluster).ok();
        alice.job(2).wait().failed().says("No such file");
    }
}
