//! Whether this node can listen to the other nodes of a job.

use super::plugin::is_program;
use super::{Finding, Site};
use sstage_base::message::shown;
use sstage_node::stage::exchange::PROGRAM;
use sstage_sys::network;

const CHECK: &str = "exchange";

/// Without it jobs still run, so nothing here is a fault but a mistake in the config.
pub fn check(site: &Site) -> Finding {
    let (config, program) = (&site.config.exchange, site.installed.helper(PROGRAM));
    if !config.enabled {
        return Finding::unused(CHECK, "each node of a job reads its sources for itself");
    }
    let address = match network::listen(config.interface(), config.ports.0.clone())
        .map(|socket| socket.local_addr())
    {
        Ok(address) => address.ok().map(|address| address.ip()),
        Err(problem) => return Finding::of_problem(CHECK, problem),
    };
    if !is_program(&program) {
        let cause =
            format!("{} is missing, so this node reads every source for itself", shown(&program));
        return Finding::warning(CHECK, cause, "install sstage again, whole and under one PREFIX");
    }
    let place = match config.interface().zip(address) {
        Some((interface, address)) => format!("{} ({address})", shown(interface)),
        None => "this node's address in Slurm".into(),
    };
    let ports = match (config.ports.0.start(), config.ports.0.end()) {
        (0, _) => "any TCP port".into(),
        (first, last) => format!("TCP ports {first}-{last}"),
    };
    Finding::ok(CHECK, format!("a job's other nodes must be able to reach {place} on {ports}"))
}
