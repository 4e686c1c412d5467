//! The docs' examples work as written.
//!
//! A block under `<!-- run: USER@HOST -->` is run, in its page's order, on one cluster a page.
//! Of a `console` block the `$ ` lines are run, and must give the error that it shows, if any.
//! Every whole job script is submitted, with or without the mark. A block under
//! `<!-- save: FILE -->` is only written to that file of alice's. The recipes have tests of their own.

use std::path::Path;

use crate::cluster::{Builder, Cluster, Job, Ran, Shell};

pub const RECIPES: &str = "docs/recipes.md";
const JOB_SCRIPT: &str = "#!/bin/bash\n#SBATCH";

pub struct Example {
    user: String,
    host: String,
    pub script: String,
    error: Option<String>,
    file: Option<String>,
}

pub fn read(file: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap()
}

/// Those of a page, or of a part of one.
pub fn examples(text: &str) -> Vec<Example> {
    let parts: Vec<&str> = text.split("\n```").collect();
    let blocks = parts.chunks_exact(2).filter_map(|pair| Example::parse(pair[0], pair[1]));
    let examples: Vec<_> = blocks.collect();
    for mark in ["\n<!-- run: ", "\n<!-- save: "] {
        let ends_with_mark =
            |part: &&&str| part.rsplit_once(mark).is_some_and(|(_, rest)| !rest.contains('\n'));
        let above_blocks = parts.iter().step_by(2).filter(ends_with_mark).count();
        assert_eq!(above_blocks, text.matches(mark).count(), "a mark has no block under it");
    }
    examples
}

impl Example {
    fn parse(before: &str, fenced: &str) -> Option<Self> {
        let (language, block) = fenced.split_once('\n')?;
        let mark = |name| before.lines().last()?.strip_prefix(name)?.strip_suffix(" -->");
        let (login, file) = (mark("<!-- run: "), mark("<!-- save: "));
        let is_job = language == "bash" && block.starts_with(JOB_SCRIPT);
        let login = login.or((is_job || file.is_some()).then_some("alice@ctl"))?;
        let (user, host) = login.split_once('@').expect("the mark has USER@HOST");
        let commands = block.lines().filter_map(|line| line.strip_prefix("$ "));
        let script = match language {
            "console" => commands.collect::<Vec<_>>().join("\n"),
            _ => format!("{block}\n"),
        };
        let error = block.lines().find(|line| line.starts_with("sstage: error: ")).map(Into::into);
        Some(Self {
            user: user.into(),
            host: host.into(),
            script,
            error,
            file: file.map(Into::into),
        })
    }

    fn shell<'c>(&self, cluster: &'c Cluster) -> Shell<'c> {
        cluster.user(&self.user).on(&self.host)
    }

    #[track_caller]
    pub fn save(&self, cluster: &Cluster) {
        self.shell(cluster).write(self.file.as_ref().expect("a block to save"), &self.script);
    }

    #[track_caller]
    pub fn submit<'c>(&self, cluster: &'c Cluster, options: &str) -> Job<'c> {
        self.shell(cluster).sbatch(options, &self.script)
    }

    /// Runs the block as commands.
    #[track_caller]
    pub fn paste(&self, cluster: &Cluster) -> Ran {
        self.shell(cluster).run(&self.script)
    }

    #[track_caller]
    fn run(&self, cluster: &Cluster) {
        if self.file.is_some() {
            self.save(cluster);
        } else if self.script.starts_with(JOB_SCRIPT) {
            self.submit(cluster, "").wait().completed();
        } else if let Some(error) = &self.error {
            self.paste(cluster).fails().says(error);
        } else {
            self.paste(cluster).ok();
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

    let steps = examples(&read("docs/administration.md"));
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
    let own_tests = ["docs/administration.md", RECIPES];
    let pages = pages.filter(|page| page.ends_with(".md") && !own_tests.contains(&&**page));
    let mut ran = 0;
    for examples in pages.map(|page| examples(&read(&page))).filter(|found| !found.is_empty()) {
        let cluster = Cluster::builder().setup("/lab/tests/fixtures/docs-site.sh").start();
        for example in examples {
            example.run(&cluster);
            ran += 1;
        }
        cluster.assert_clean();
    }
    assert!(ran > 0);
}
