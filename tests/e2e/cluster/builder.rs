//! What a cluster is made with, and starting it.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

use super::shell::Capture;
use super::{Cluster, quoted};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

/// The plugin, the helpers and slowfs, which `cargo test` alone would leave stale.
static BUILD: LazyLock<PathBuf> = LazyLock::new(|| make("test-build").join("tools"));

static VM_IMAGE: LazyLock<PathBuf> = LazyLock::new(|| make("vm-build").join("vm/image"));

/// Makes `goal`, unless make has started these tests. Returns cargo's target directory.
pub fn make(goal: &str) -> &'static Path {
    if std::env::var_os("SSTAGE_TEST_BUILT").is_none() {
        let mut make = Command::new("make");
        make.args(["-s", "-C", CHECKOUT, goal]).env_remove("MAKEFLAGS");
        let made = make.output().expect("make is installed");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    }
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// The deb or rpm that `SSTAGE_TEST_PACKAGE` names, which clusters then get in place of the build.
struct Package {
    /// It travels with the test's tools, to /usr/local/bin.
    tools: TempDir,
    install: String,
}

impl Package {
    fn from_env() -> Option<Self> {
        let file = PathBuf::from(std::env::var_os("SSTAGE_TEST_PACKAGE")?);
        let (bring, install) = if file.extension().is_some_and(|ending| ending == "rpm") {
            // A cluster's root has no rpm, nor the packages that an rpm asks for.
            let bring = r#"rpm --root "$PWD/root" --nodeps -i "$2"; tar -C root -cf package usr; rm -r root"#;
            (bring, "tar -C / --no-overwrite-dir -xf")
        } else {
            (r#"cp "$2" package"#, "dpkg -i")
        };
        let tools = tempfile::tempdir().unwrap();
        let brought = Command::new("sh")
            .args(["-ec", &format!(r#"cp -r "$1/." .; {bring}"#), "sh"])
            .args([&BUILD, &Path::new(CHECKOUT).join(file)])
            .current_dir(&tools)
            .output()
            .unwrap();
        assert!(brought.status.success(), "{}", String::from_utf8_lossy(&brought.stderr));
        let enable =
            "ln -s /usr/share/sstage/plugstack.conf /etc/slurm/plugstack.conf.d/00-sstage.conf";
        Some(Self { tools, install: format!("{install} /usr/local/bin/package\n{enable}\n") })
    }
}

#[derive(Clone, Default)]
pub struct Builder {
    conf: String,
    plugstack: String,
    setup: String,
    settings: Vec<(String, String)>,
    nodes: Option<usize>,
    is_vm: bool,
}

impl Builder {
    /// Adds slurm.conf lines. They replace defaults of the same key.
    pub fn slurm_conf(mut self, lines: &str) -> Self {
        self.conf += &format!("{lines}\n");
        self
    }

    /// Adds plugstack.conf lines, after sstage's own (/etc/slurm/plugstack.conf.d/00-sstage.conf).
    pub fn plugstack(mut self, lines: &str) -> Self {
        self.plugstack += &format!("{lines}\n");
        self
    }

    /// Writes /etc/slurm/sstage.toml. There is none by default.
    pub fn config(self, toml: &str) -> Self {
        self.setup(&format!("printf %s {} >/etc/slurm/sstage.toml", quoted(toml)))
    }

    /// Adds shell text that root runs before the daemons start. The checkout is at /lab.
    pub fn setup(mut self, script: &str) -> Self {
        self.setup += &format!("{script}\n");
        self
    }

    /// Gives one node an ext4 /scratch of this size (such as `16M`) and about this many inodes.
    pub fn scratch(self, node: &str, size: &str, inodes: u32) -> Self {
        self.setting(&format!("SCRATCH_{}", node.to_uppercase()), &format!("ext4:{size}:{inodes}"))
    }

    pub fn tmpfs_scratch(self, node: &str, size: &str, inodes: u32) -> Self {
        self.setting(&format!("SCRATCH_{}", node.to_uppercase()), &format!("tmpfs:{size}:{inodes}"))
    }

    pub fn nodes(self, count: usize) -> Self {
        Self { nodes: Some(count), ..self }.setting("NODES", &count.to_string())
    }

    /// Gives each node a network namespace, on a bridge with the controller.
    pub fn own_networks(self) -> Self {
        self.setting("NETWORKS", "1")
    }

    /// Shell text that root runs on each node before its slurmd starts.
    pub fn node_setup(self, script: &str) -> Self {
        self.setting("NODE_SETUP", script)
    }

    /// Runs it in the emulated machine (tools/vm.sh), whose one node is also the controller.
    pub fn in_vm(self) -> Self {
        Self { is_vm: true, nodes: Some(1), ..self }
    }

    /// Sets any of the variables that tools/cluster.sh or tools/vm.sh documents.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    #[track_caller]
    pub fn start(self) -> Cluster {
        let vm = self.is_vm.then(|| tempfile::tempdir().unwrap());
        Cluster { process: self.boot(vm.as_ref().map(TempDir::path)), vm, made_with: self }
    }

    pub(super) fn node_names(&self) -> impl Iterator<Item = String> + use<> {
        (1..=self.nodes.unwrap_or(2)).map(|number| format!("n{number}"))
    }

    /// `vm` holds the emulated machine's disks.
    #[track_caller]
    pub(super) fn boot(&self, vm: Option<&Path>) -> Child {
        let errors = Capture::new();
        let script = if vm.is_some() { "vm.sh" } else { "cluster.sh" };
        let mut command = Command::new(format!("{CHECKOUT}/tools/{script}"));
        match vm {
            Some(state) => command.args([&VM_IMAGE, state]),
            None => command.env("PROFILE", "debug").env("TOOLS", &*BUILD),
        };
        let mut setup = self.setup.clone();
        let package = Package::from_env().filter(|_| vm.is_none());
        if let Some(package) = &package {
            command.env("PROFILE", "none").env("TOOLS", package.tools.path());
            setup.insert_str(0, &package.install);
        }
        let mut process = command
            .args(["sh", "-c", "echo ready; exec cat"])
            .envs([("CONF", &self.conf), ("PLUGSTACK", &self.plugstack), ("SETUP", &setup)])
            .envs(self.settings.clone())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors.writer())
            .spawn()
            .expect("the cluster's script runs");
        let greeting = BufReader::new(process.stdout.as_mut().unwrap()).lines().next();
        if greeting.is_none() {
            let _ = process.wait();
            panic!("the cluster (which needs root) did not start:\n{}", errors.text());
        }
        process
    }
}
