//! Shared storage at /slow that a test can hang, break and count requests on.

use crate::cluster::{Background, Cluster, Shell, eventually};

/// Holds up every read of a file whose path has `gate` in it.
pub const HOLD_GATE: &str = "hang=read,match=gate";

/// Shows /pfs/alice/data, with no attribute cache, so a change there is seen at once.
pub struct Slow<'c> {
    root: Shell<'c>,
    _daemon: Background<'c>,
}

impl<'c> Slow<'c> {
    /// `fill` is shell text that alice runs in the source.
    pub fn mount(cluster: &'c Cluster, fill: &str, options: &str) -> Self {
        cluster.alice().run(&format!("mkdir -p data; cd data; {fill}")).ok();
        let options = format!("ttl=0,control=/pfs/faults,{options}");
        Self {
            _daemon: cluster.mount_slowfs("/pfs/alice/data", "/slow", &options),
            root: cluster.root(),
        }
    }

    /// Any copy of /slow/set stays in the middle until [`Slow::release`].
    pub fn gated(cluster: &'c Cluster) -> Self {
        let slow = Self::mount(cluster, "mkdir set; echo first >set/a; echo last >set/gate", "");
        slow.fault(HOLD_GATE);
        slow
    }

    pub fn fault(&self, fault: &str) {
        self.root.write("/pfs/faults", fault);
    }

    pub fn release(&self) {
        self.fault("");
    }

    pub fn counter(&self, name: &str) -> u64 {
        let counter = self.root.run(&format!("sed -n 's/^{name} //p' /slow/.slowfs-stats")).ok();
        counter.stdout.trim().parse().unwrap()
    }
}

/// Waits until `count` copies on `node` are in `state`, as `sstage status --json` names it.
#[track_caller]
pub fn wait_for_copies(cluster: &Cluster, node: &str, state: &str, count: usize) {
    eventually(&format!("{count} copies on {node} are {state}"), || {
        let status = cluster.node(node).run("sstage status --json").ok().stdout;
        status.matches(&format!(r#""state":"{state}""#)).count() == count
    });
}
