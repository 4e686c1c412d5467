//! The docs' examples work as written.
//!
//! A block under `<!-- run: USER@HOST -->` is run, in its page's order, on one cluster a page.
//! Of a `console` block the `$ ` lines are run, and must give the error that it shows, if any.
//! Every whole job script is submitted, with or without the mark.

use std::path::Path;

use crate::cluster::{Builder, Cluster};

struct Example {
    user: String,
    host: String,
    script: String,
    error: Option<String>,
}

fn read(file: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap()
}

fn examples(page: &str) -> Vec<Example> {
    let parse = |marked: &str| {
        let (login, rest) = marked.split_once(" -->\n```")?;
        let (user, host) = login.split_once('@')?;
        let (language, block) = rest.split("```").next()?.split_once('\n')?;
        let commands = block.lines().filter_map(|line| line.strip_prefix("$ "));
        let script = match language {
            "console" => commands.collect::<Vec<_>>().join("\n"),
            _ => block.into(),
        };
        let error = block.lines().find(|line| line.starts_with("sstage: error: ")).map(Into::into);
        Some(Example { user: user.into(), host: host.into(), script, error })
    };
    let job_script = "\n```bash\n#!/bin/bash\n#SBATCH";
    let text = read(page).replace(job_script, &format!("\n<!-- run: alice@ctl -->{job_script}"));
    let marked = text.split("\n<!-- run: ").skip(1);
    marked.map(|marked| parse(marked).expect("a block under the mark")).collect()
}

impl Example {
    #[track_caller]
    fn run(&self, cluster: &Cluster) {
        let shell = cluster.user(&self.user).on(&self.host);
        if self.script.starts_with("#!/bin/bash\n#SBATCH") {
            shell.sbatch("", &self.script).wait().completed();
        } else if let Some(error) = &self.error {
            shell.run(&self.script).fails().says(error);
        } else {
            shell.run(&self.script).ok();
        }
    }
}

/// A site that runs pyxis and scripts of its own, where sstage is installed and not yet on.
fn live_site() -> Builder {
    let systemctl = r#"#!/bin/bash -e
        [ "$*" = "try-restart slurmd" ]
        pid=$(</run/slurmd.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.05; done
        slurmd -N $(hostname); until grep -q ":1B59 0*:0000 0A" /proc/net/tcp; do sleep 0.05; done"#;
    Cluster::builder()
        .slurm_conf("Prolog=/etc/slurm/own\nEpilog=/etc/slurm/own")
        .setup("printf '#!/bin/sh\\necho $SLURM_SCRIPT_CONTEXT >>/pfs/own.log' >/etc/slurm/own")
        .setup("cd /etc/slurm; chmod +x own; rm -r plugstack.conf.d")
        .setup("echo required /usr/local/bin/spank_pyxis.so >plugstack.conf")
        .setup(&format!("echo '{systemctl}' | install /dev/stdin /usr/local/bin/systemctl"))
}

#[test]
fn an_admin_switches_sstage_on_and_off_under_a_running_job() {
    let cluster = live_site().start();
    let alice = cluster.alice();
    let earlier =
        alice.sbatch("-w n1", "echo up; until test -e go; do sleep 0.2; done; srun echo unharmed");
    earlier.wait_for("up");
    // The examples' machine is n1, and the other node has not been restarted.
    cluster.root().run("scontrol update partition=main nodes=n1").ok();

    let steps = examples("docs/administration.md");
    let [switch_on @ .., off_switch, way_back] = steps.as_slice() else { panic!("too few") };
    for step in switch_on {
        step.run(&cluster);
    }
    cluster.node("n1").run("sstage doctor").ok().says("sstage loads before pyxis");
    alice.run("touch go").ok();
    earlier.wait().completed().says("unharmed");
    cluster.assert_clean();
    cluster.root().run("cat /pfs/own.log").says("prolog_slurmd").says("epilog_slurmd");

    off_switch.run(&cluster);
    alice.run("srun --stage-to-scratch=try ls /scratch").ok().stdout_is("");
    way_back.run(&cluster);
    alice.run("srun --stage-to-scratch=try true").fails().says("unrecognized option");
    alice.run("srun true").ok();
    cluster.assert_clean();
}

#[test]
fn the_docs_show_the_jobs_that_the_examples_run() {
    assert!(read("README.md").contains(&read("examples/demo/job.sbatch")));
    assert!(read("docs/many-nodes.md").contains(&read("examples/split/job.sbatch")));
}

#[test]
fn the_examples_of_the_other_pages_run() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let names = docs.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let pages = names.map(|name| format!("docs/{}", name.display()));
    let pages = pages.filter(|page| page.ends_with(".md") && page != "docs/administration.md");
    let mut ran = 0;
    for examples in pages.map(|page| examples(&page)).filter(|found| !found.is_empty()) {
        let cluster = Cluster::builder().setup("/lab/tests/fixtures/docs-site.sh").start();
        for example in examples {
            example.run(&cluster);
            ran += 1;
        }
        cluster.assert_clean();
    }
    assert!(ran > 0);
}
