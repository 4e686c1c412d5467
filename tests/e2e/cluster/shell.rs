//! Running shell text in the cluster, and judging what came of it.

use std::fmt;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::NamedTempFile;

use super::{Cluster, Job, poll};

/// One user on one host. Each script runs in a fresh bash, in the user's home.
#[derive(Clone)]
pub struct Shell<'c> {
    cluster: &'c Cluster,
    user: String,
    host: String,
}

impl<'c> Shell<'c> {
    pub(super) fn new(cluster: &'c Cluster, user: &str) -> Self {
        Self { cluster, user: user.into(), host: "ctl".into() }
    }

    pub fn on(&self, host: &str) -> Self {
        Self { host: host.into(), ..self.clone() }
    }

    /// Runs `script` under `bash -e`, so it stops at the first command that fails.
    #[track_caller]
    pub fn run(&self, script: &str) -> Ran {
        self.spawn(script).wait()
    }

    pub(super) fn try_run(&self, script: &str) -> Option<Ran> {
        self.spawn(script).try_wait()
    }

    pub fn spawn(&self, script: &str) -> Background<'c> {
        static SCRIPTS: AtomicU32 = AtomicU32::new(0);
        let pid_file = format!("/run/scripts/{}", SCRIPTS.fetch_add(1, Ordering::Relaxed));
        let note_pid = format!(r#"echo $$ >{pid_file}; exec bash -ec "$0" bash"#);
        let (stdout, stderr) = (Capture::new(), Capture::new());
        let process = self
            .as_root(
                &[
                    &["cluster-host", "run", &self.host, &self.user][..],
                    // nsenter stops when its child does, and would then never let the cluster end.
                    &["sh", "-c", r#""$@"; exit $?"#, "sh"],
                    &["setsid", "sh", "-c", &note_pid, script],
                ]
                .concat(),
            )
            .env_clear()
            .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .stdin(Stdio::null())
            .stdout(stdout.writer())
            .stderr(stderr.writer())
            .spawn()
            .expect("nsenter or ssh runs");
        let script = format!("{}@{}$ {script}", self.user, self.host);
        Background { shell: self.clone(), script, pid_file, process, stdout, stderr }
    }

    /// A command that runs `words` on the controller.
    fn as_root(&self, words: &[&str]) -> Command {
        if let Some(state) = &self.cluster.vm {
            let mut ssh = Command::new("ssh");
            // Without its master, ssh would look for a host of that name.
            ssh.args(["-F", "none", "-o", "ProxyCommand=false", "-S"])
                .arg(state.path().join("ssh"));
            ssh.arg("vm").args(words.iter().map(|word| quoted(word)));
            return ssh;
        }
        let namespaces = [
            ("mount", "mnt"),
            ("net", "net"),
            ("uts", "uts"),
            ("ipc", "ipc"),
            ("pid", "pid_for_children"),
        ];
        let (cluster, mut nsenter) = (self.cluster.process.id(), Command::new("nsenter"));
        nsenter.args(namespaces.map(|(flag, file)| format!("--{flag}=/proc/{cluster}/ns/{file}")));
        nsenter.args(words);
        nsenter
    }

    /// Repeats `script` until it succeeds.
    #[track_caller]
    pub fn eventually(&self, script: &str) -> Ran {
        let success = poll(|| self.try_run(script).filter(|ran| ran.code == 0));
        success.unwrap_or_else(|| self.run(script)).ok()
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        self.run(&format!("printf %s {} >{}", quoted(text), quoted(path))).ok();
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.run(&format!("cat {}", quoted(path))).ok().stdout
    }

    /// Submits `script`, which may begin with `#SBATCH` lines; `#!/bin/bash -e` is put before it.
    /// `options` is shell text.
    #[track_caller]
    pub fn sbatch(&self, options: &str, script: &str) -> Job<'c> {
        let submitted = self.try_sbatch(options, script).ok();
        Job::new(self, submitted.stdout.trim().parse().expect("sbatch prints a job id"))
    }

    /// What sbatch itself says to `script`, for a submission that may be refused or warned about.
    #[track_caller]
    pub fn try_sbatch(&self, options: &str, script: &str) -> Ran {
        let lines: Vec<_> = script
            .lines()
            .map(|line| if line.trim().starts_with("#SBATCH") { line.trim() } else { line })
            .collect();
        let text = quoted(&format!("#!/bin/bash -e\n{}\n", lines.join("\n")));
        self.run(&format!(
            "script=$(mktemp); printf %s {text} >$script; sbatch --parsable {options} $script"
        ))
    }

    /// A job that was submitted some other way.
    pub fn job(&self, id: u32) -> Job<'c> {
        Job::new(self, id)
    }
}

/// A script that is still running. It ends with the cluster at the latest.
pub struct Background<'c> {
    shell: Shell<'c>,
    script: String,
    pid_file: String,
    process: Child,
    stdout: Capture,
    stderr: Capture,
}

impl Background<'_> {
    /// Standard output, then standard error, so far.
    pub fn output(&self) -> String {
        self.stdout.text() + &self.stderr.text()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> &Self {
        let said = poll(|| self.output().contains(text).then_some(())).is_some();
        assert!(said, "{text:?} never came from {}\n{}", self.script, self.output());
        self
    }

    /// Signals the script's process group, as a terminal does: `INT` is Ctrl-C.
    #[track_caller]
    pub fn signal(&self, name: &str) -> &Self {
        self.shell.eventually(&format!("test -s {}", self.pid_file));
        self.shell.run(&format!("kill -{name} -- -$(<{})", self.pid_file)).ok();
        self
    }

    #[track_caller]
    pub fn wait(mut self) -> Ran {
        let ran = self.try_wait();
        assert!(ran.is_some(), "never ended: {}\n{}", self.script, self.output());
        ran.unwrap()
    }

    fn try_wait(&mut self) -> Option<Ran> {
        let status = poll(|| self.process.try_wait().unwrap())?;
        Some(Ran {
            script: self.script.clone(),
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout: self.stdout.text(),
            stderr: self.stderr.text(),
        })
    }
}

/// A finished script. The assertions chain, and show everything when they fail.
pub struct Ran {
    script: String,
    /// As a shell gives it: 128 + N for signal N.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Standard output, then standard error.
    pub fn output(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        assert!(self.code != 0, "expected a failure\n{self}");
        self
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == code, "expected exit code {code}\n{self}");
        self
    }

    /// On either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.output().contains(text), "expected {text:?}\n{self}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.output().contains(text), "did not expect {text:?}\n{self}");
        self
    }

    /// The whole of standard output, but for white space at its ends.
    #[track_caller]
    pub fn stdout_is(self, text: &str) -> Self {
        assert!(self.stdout.trim() == text.trim(), "expected the output {text:?}\n{self}");
        self
    }
}

impl fmt::Display for Ran {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { script, code, stdout, stderr } = self;
        write!(f, "{script}\n-- exit code {code}\n-- stdout:\n{stdout}-- stderr:\n{stderr}")
    }
}

/// Output goes to a file, as a pipe would stay open for as long as any daemon holds it.
pub(super) struct Capture(NamedTempFile);

impl Capture {
    pub(super) fn new() -> Self {
        let file = tempfile::Builder::new().append(true).tempfile().unwrap();
        // Lets a user open /dev/stderr.
        file.as_file().set_permissions(Permissions::from_mode(0o622)).unwrap();
        Self(file)
    }

    pub(super) fn writer(&self) -> File {
        self.0.as_file().try_clone().unwrap()
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.0.path()).unwrap()).into_owned()
    }
}

/// `text` as one word of shell.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
