//! Submissions at a made-up site, whose root is written `@`.

mod good_jobs;
mod hints;
mod levels;
mod mistakes;
mod scratch;
mod scripts;
mod urls;

use std::fs;
use std::os::unix::fs::symlink;

use super::*;
use sstage_site::submission::{Client, Word};

const CONFIG: &str = r#"
    scratch.root = "@/scratch"
    tmp.sweep = ["@/tmp"]
    containers.enroot_config = ["@/enroot"]
    volume = [
        { path = "@/pfs", kind = "pfs" },
        { path = "@/datasets", kind = "dataset" },
        { path = "@/datasets/inbox", kind = "sfs" },
        { path = "@/unmounted", kind = "pfs" },
        { path = "@/absent", kind = "pfs" },
        { path = "@/nvme", kind = "local" },
    ]
"#;

const MOUNTS: &str = "\
1 0 0:1 / / ro - ext4 disk rw
2 1 0:2 / @/pfs rw - lustre mds rw
3 1 0:3 / @/datasets rw - nfs4 host rw
4 1 0:4 / @/archive ro - nfs4 host rw
5 4 0:5 / @/archive/new rw - nfs4 host rw
6 2 0:6 / @/pfs/out/nested rw - lustre mds rw
7 1 0:7 / @/datasets2 rw - nfs4 host rw";

const DIRS: &str = "pfs/home pfs/out/nested pfs/data datasets/mnist datasets/inbox datasets2 \
    archive/new unmounted nvme scratch tmp enroot";

struct Lab {
    root: tempfile::TempDir,
    config: String,
    mounts: String,
    environment: Vec<(&'static str, &'static str)>,
    slurm_release: (u32, u32),
}

impl Lab {
    fn new() -> Self {
        let root = tempfile::tempdir_in("/tmp").unwrap();
        let environment = vec![("HOME", "@/pfs/home"), ("USER", "alice")];
        let lab = Self {
            root,
            config: CONFIG.into(),
            mounts: MOUNTS.into(),
            environment,
            slurm_release: (24, 11),
        };
        DIRS.split(' ').for_each(|dir| fs::create_dir_all(lab.root.path().join(dir)).unwrap());
        lab.write("@/pfs/image.sqsh", "");
        lab.write("@/pfs/data/a.tar", "");
        for (link, target) in [
            ("@/common", "datasets"),
            ("@/pfs/out/link", "@/datasets/mnist"),
            ("@/datasets/away", "../pfs/out"),
        ] {
            symlink(lab.real(target), lab.real(link)).unwrap();
        }
        lab
    }

    fn configured(mut self, lines: &str) -> Self {
        self.config += lines;
        self
    }

    fn with(mut self, name: &'static str, value: &'static str) -> Self {
        self.environment.push((name, value));
        self
    }

    fn real(&self, text: &str) -> String {
        text.replace('@', self.root.path().to_str().unwrap())
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(std::path::Path::new(&self.real(path)).parent().unwrap()).unwrap();
        fs::write(self.real(path), self.real(text).replace("[*]", "[@]")).unwrap();
    }

    /// What the user reads. A text with several lines is a script, and `IMAGE` stands for a good one.
    fn says(&self, text: &str) -> String {
        let text = text.replace(" IMAGE", " --container-image=@/pfs/image.sqsh");
        let is_script = text.contains('\n');
        self.write(
            "@/pfs/home/job.sh",
            &format!("#!/bin/bash\n{}", if is_script { &text } else { "" }),
        );
        let line = self.real(if is_script { "sbatch job.sh" } else { &text });
        let mut words = line.split(' ').map(|word| Word::from(word.replace('␣', " ")));
        let submission = Submission {
            input: None,
            dir: self.real("@/pfs/home").into(),
            environment: self
                .environment
                .iter()
                .map(|(name, value)| (name.to_string(), self.real(value)))
                .collect(),
            slurm_release: Some(self.slurm_release),
            ..Submission::here(Client::named(&words.next().unwrap()).unwrap(), words.collect())
        };
        let config = Config::parse(&self.real(&self.config), "test".as_ref()).unwrap();
        let mut messages = Vec::new();
        for submission in read_options(submission).unwrap() {
            let mounts = MountTable::parse(self.real(&self.mounts).as_bytes());
            check(&submission, &config, mounts, &mut |said| {
                messages.extend(said.finding().as_ref().map(CheckFinding::message))
            });
        }
        messages.join("\n").replace(&self.real("@"), "@")
    }

    #[track_caller]
    fn is_silent(&self, texts: &[&str]) {
        for text in texts {
            assert_eq!(self.says(text), "", "{text}");
        }
    }

    /// Each text has one finding, from `rule`, and it holds the words that are paired with it.
    #[track_caller]
    fn finds(&self, severity: &str, rule: &str, cases: &[(&str, &str)]) {
        for (text, words) in cases {
            let said = self.says(text);
            let is_right = said.starts_with(&format!("sstage: {severity}: "))
                && said.contains(&format!("[{rule}]\nhint: "));
            assert!(
                is_right && said.contains(words) && said.lines().count() == 2,
                "{text}\n{said}"
            );
        }
    }
}
