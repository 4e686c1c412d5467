//! A throwaway Slurm cluster (tools/cluster.sh) for one test, with sstage installed.
//!
//! ```ignore
//! let cluster = Cluster::start();
//! cluster.alice().run("mkdir data; echo hello >data/file").ok();
//! let job = cluster.alice().sbatch("--stage-to-scratch=data", "cat $SSTAGE_DIR/data/file");
//! job.wait().completed().says("hello");
//! cluster.assert_clean();
//! ```

mod builder;
mod job;
mod s3;
mod shell;

use std::process::Child;
use std::time::{Duration, Instant};

pub use builder::{Builder, make};
pub use job::{Ended, Job};
pub use shell::{Background, Ran, Shell, quoted};

pub const NODES: [&str; 2] = ["n1", "n2"];

/// How long anything may take. It is generous, since it only ends tests that have failed.
const PATIENCE: Duration = Duration::from_secs(300);

/// Lives as long as its standard input is open, so it also ends when the test process dies.
pub struct Cluster {
    process: Child,
    /// The emulated machine's disks, and the socket that leads into it.
    vm: Option<tempfile::TempDir>,
    made_with: Builder,
}

impl Cluster {
    pub fn start() -> Self {
        Self::builder().start()
    }

    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A login on the controller, in the user's home. [`Shell::on`] moves it to a node.
    pub fn user(&self, name: &str) -> Shell<'_> {
        Shell::new(self, name)
    }

    pub fn alice(&self) -> Shell<'_> {
        self.user("alice")
    }

    pub fn root(&self) -> Shell<'_> {
        self.user("root")
    }

    /// Root on a node.
    pub fn node(&self, name: &str) -> Shell<'_> {
        self.root().on(name)
    }

    pub fn nodes(&self) -> Vec<String> {
        self.made_with.node_names().collect()
    }

    /// Cuts the emulated machine's power, and boots it again.
    #[track_caller]
    pub fn power_cycle(&mut self) {
        self.power_off();
        self.process = self.made_with.boot(Some(self.vm.as_ref().expect("a machine").path()));
    }

    fn power_off(&mut self) {
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }

    /// Replaces /etc/slurm/sstage.toml.
    pub fn configure(&self, toml: &str) {
        self.root().write("/etc/slurm/sstage.toml", toml);
    }

    /// Everything sent to /dev/log on `ctl`, `n1` or `n2`, a message a line.
    pub fn syslog(&self, host: &str) -> String {
        match self.vm {
            Some(_) => self.root().run("journalctl -q -o cat -t sstage").ok().stdout,
            None => self.root().read(&format!("/var/log/slurm/{host}.syslog")),
        }
    }

    #[track_caller]
    pub fn logs(&self, host: &str, text: &str) {
        eventually(&format!("{host} logs {text:?}"), || self.syslog(host).contains(text));
    }

    /// Slurm's own log on `ctl`, `n1` or `n2`.
    pub fn slurm_log(&self, host: &str) -> String {
        self.root().read(&format!("/var/log/slurm/{host}.log"))
    }

    /// Such as `(24, 11)`.
    pub fn slurm_release(&self) -> (u32, u32) {
        let version = self.root().run("sinfo -V").ok().stdout;
        let mut numbers = version.split([' ', '.']).filter_map(|word| word.parse().ok());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }

    /// Shows `source` at `at` on every host through tools/slowfs.c, with options such as
    /// `delay_us=50000`. [`Background::signal`] with `STOP` on the result hangs the volume.
    pub fn mount_slowfs(&self, source: &str, at: &str, options: &str) -> Background<'_> {
        let options = format!("source={source},{options}");
        let options = options.trim_end_matches(',');
        let daemon = self.root().spawn(&format!("mkdir -p {at}; exec slowfs -f -o {options} {at}"));
        self.root().eventually(&format!("grep -q ' {at} .* - fuse' /proc/self/mountinfo"));
        daemon
    }

    pub fn stop_slurmd(&self, node: &str) {
        self.root().run(&format!("cluster-host stop-slurmd {node}")).ok();
    }

    pub fn start_slurmd(&self, node: &str) {
        self.root().run(&format!("cluster-host start-slurmd {node}")).ok();
    }

    pub fn restart_slurmd(&self, node: &str) {
        self.stop_slurmd(node);
        self.start_slurmd(node);
    }

    /// Ends every process of `node` at once and loses its disks, with no epilog. Slurm takes it for
    /// down and requeues its jobs, which then wait for [`Job::start_again`].
    #[track_caller]
    pub fn kill_node(&self, node: &str) {
        self.root().run(&format!("cluster-host kill-node {node}")).ok();
    }

    /// Brings a killed node back, empty and in service.
    #[track_caller]
    pub fn boot_node(&self, node: &str) {
        self.root().run(&format!("cluster-host boot-node {node}")).ok();
    }

    /// From 23.11 on this replaces each slurmd some time later, which is waited for on `node`.
    pub fn reconfigure(&self, node: &str) {
        let old = self.node(node).read("/run/slurmd.pid");
        self.root().run("scontrol reconfigure").ok();
        if self.slurm_release() >= (23, 11) {
            self.node(node).eventually(&format!("test ! -e /proc/{}", old.trim()));
        }
    }

    /// Waits until every job has ended, epilogs included.
    #[track_caller]
    pub fn wait_idle(&self) {
        self.root().eventually("squeue -h | (! grep .)");
    }

    #[track_caller]
    pub fn assert_no_drain(&self) {
        self.root().run("sinfo -h -R -o '%N: %E'").ok().stdout_is("");
    }

    /// Waits for all jobs to end. Then no node is drained, and none keeps a job's file, an sstage
    /// process or a mount under /scratch. The cache may stay.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.wait_idle();
        self.assert_no_drain();
        for node in self.nodes() {
            self.node(&node).eventually(&format!("{{ {LEFTOVERS} }} | (! grep .)"));
        }
    }

    fn print_logs(&self) {
        let logs = match self.vm {
            Some(_) => {
                "squeue -t all; sinfo -R; journalctl -n 50; ps -N --ppid 2 -o user,stat,wchan:20,args
                 tail -n 20 /var/log/slurm/* /export/*/slurm-*.out"
            }
            None => "squeue -t all; sinfo -R; tail -n 40 /var/log/slurm/* /pfs/*/slurm-*.out",
        };
        if let Some(ran) = self.root().try_run(&format!("{logs} 2>/dev/null")) {
            eprintln!("---- the cluster at the failure ----\n{}", ran.stdout);
        }
    }
}

/// Lists what a node should not hold once its jobs are over.
const LEFTOVERS: &str = r"
    find /scratch -mindepth 1 -maxdepth 1 ! -name .sstage
    find /scratch/.sstage -mindepth 2 -path '/scratch/.sstage/cache*' -prune -o -print 2>/dev/null
    find /proc/[0-9]*/exe -lname '*sstage*' -printf 'process %h: %l\n' 2>/dev/null
    grep ' /scratch/' /proc/self/mounts
";

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_logs();
        }
        self.power_off();
    }
}

/// Polls until `holds` is true. `what` completes "gave up waiting until ...".
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(poll(|| holds().then_some(())).is_some(), "gave up waiting until {what}");
}

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let result = attempt();
        if result.is_some() || began.elapsed() > PATIENCE {
            return result;
        }
        let pause = began.elapsed() / 8;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(500)));
    }
}
