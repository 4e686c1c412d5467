//! The cluster's nodes, as one call of `sinfo` shows them.

use std::collections::HashMap;
use std::env;
use std::time::Duration;

use sstage_base::message::{Problem, Result};
use sstage_site::config::Config;
use sstage_slurm::host_list;
use sstage_sys::command;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Worker {
    pub name: String,
    state: String,
    /// With the default one first. A name that Slurm does not know has none.
    pub partitions: Vec<String>,
    pub is_in_default_partition: bool,
    /// Its `TmpDisk`, which `--tmp` is compared with.
    pub tmp_bytes: u64,
}

/// The nodes of the host list `list`, in its order, or else all.
pub fn look_up(config: &Config, list: Option<&str>) -> Result<Vec<Worker>> {
    let named = list.map(host_list::distinct).transpose()?;
    if named.as_ref().is_some_and(Vec::is_empty) {
        return Err(Problem::new("the list of nodes is empty").hint("is a variable unset?"));
    }
    let mut sinfo = config.slurm_command("sinfo");
    sinfo.args(["--noheader", "--all", "--Node", "--format=%N %P %T %d"]);
    let answer = command::run(&mut sinfo, b"", TIMEOUT)?;
    if !answer.status.success() {
        let why = String::from_utf8_lossy(&answer.stderr);
        return Err(Problem::new(format!("sinfo failed: {}", why.trim()))
            .hint("try again when the controller answers"));
    }
    let (mut order, mut known) = (Vec::new(), HashMap::new());
    for line in String::from_utf8_lossy(&answer.stdout).lines() {
        let [name, partition, state, tmp] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let node: &mut Worker = known.entry(name.to_owned()).or_insert_with(|| {
            order.push(name.to_owned());
            let tmp_bytes = tmp.parse::<u64>().unwrap_or(0).saturating_mul(1 << 20);
            Worker { name: name.into(), state: state.into(), tmp_bytes, ..Worker::default() }
        });
        match partition.strip_suffix('*') {
            Some(default) => node.partitions.insert(0, default.into()),
            None => node.partitions.push(partition.into()),
        }
        node.is_in_default_partition |= partition.ends_with('*');
    }
    let find = |name: String| known.remove(&name).unwrap_or(Worker { name, ..Worker::default() });
    Ok(named.unwrap_or(order).into_iter().map(find).collect())
}

impl Worker {
    /// The partitions to try: the one that the caller chose, or else all of the node's.
    pub fn partitions_to_try(&self) -> Vec<String> {
        env::var("SLURM_PARTITION").map_or_else(|_| self.partitions.clone(), |chosen| vec![chosen])
    }

    pub fn require_known(&self) -> Result<()> {
        match self.partitions.is_empty() {
            true => Err(Problem::new(format!("no partition has a node named {}", self.name))
                .hint("check it with `sinfo -N`")),
            false => Ok(()),
        }
    }

    /// A job would wait for ever on a node that is down, and would boot one that is switched off.
    pub fn require_in_service(&self) -> Result<()> {
        self.require_known()?;
        match self.state.trim_end_matches(['+', '-']) {
            "idle" | "mixed" | "allocated" | "completing" | "planned" => Ok(()),
            "reserved" | "maint" if env::var_os("SLURM_RESERVATION").is_some() => Ok(()),
            state => Err(Problem::new(format!("not asked, as its state is {state}")).hint(
                "try again when it is in service; for a reserved node, set SLURM_RESERVATION",
            )),
        }
    }

    pub fn is_full(&self) -> bool {
        self.state.starts_with("allocated")
    }
}
