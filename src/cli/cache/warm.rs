//! `sstage cache warm` and `unpin`

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use nix::unistd::geteuid;
use serde::{Deserialize, Serialize};

use super::in_cache;
use crate::cli::on_nodes::{self, Patience, Worker, srun};
use crate::cli::selection::Selection;
use crate::cli::{print, require_root};
use sstage_base::amount::Amount;
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::url::is_url;
use sstage_base::{JobId, message};
use sstage_node::cache::{Cache, Version};
use sstage_site::config::Config;
use sstage_slurm::host_list::compress;

/// Once its job runs, a node needs no longer to take a pin away.
const TIME_TO_UNPIN: Duration = Duration::from_secs(60);

/// Fill the nodes' caches before jobs need the data, reading the source only once
///
/// It runs one job on those nodes, and waits for it. Root fills the cache for all users if cache.account is set.
///
/// Example: sstage cache warm /datasets/course --nodes 'lab[01-20]'
#[derive(clap::Args)]
pub struct Warm {
    /// Files, directories, URLs or quoted globs, as jobs will name them
    #[arg(value_name = "SRC", required_unless_present = "here")]
    sources: Vec<PathBuf>,
    /// The nodes to warm; by default, all in the default partition that are in service
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    /// As root: keep the copies in the cache until `sstage cache unpin`
    #[arg(long)]
    pin: bool,
    /// Each SRC is an image, which jobs will stage with the flag `mount`
    #[arg(long, conflicts_with_all = ["extract", "follow"])]
    mount: bool,
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the job's tasks: pin what it has brought, and say what that is.
    #[arg(long, hide = true)]
    here: bool,
}

/// Let pinned copies be evicted again
#[derive(clap::Args)]
pub struct Unpin {
    /// The sources, written as they were for `sstage cache warm --pin`
    #[arg(value_name = "SRC", required = true)]
    sources: Vec<PathBuf>,
    /// The nodes to unpin them on, by a short job on each; by default, all that are in service
    #[arg(long, value_name = "LIST")]
    nodes: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// For the job on each node.
    #[arg(long, hide = true)]
    here: bool,
}

/// What happened on one node.
#[derive(Serialize, Deserialize)]
struct Row {
    node: String,
    entries: Vec<Entry>,
    error: Option<Problem>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    source: String,
    shared: bool,
    pinned: bool,
    #[serde(flatten)]
    amount: Amount,
}

impl Row {
    fn new(node: String, outcome: Result<Vec<Entry>>) -> Self {
        Self { node, error: outcome.as_ref().err().cloned(), entries: outcome.unwrap_or_default() }
    }

    fn print_for_other_host(outcome: Result<Vec<Entry>>) -> Result<ExitCode> {
        print(&message::json(&Self::new(on_nodes::this_node(), outcome)));
        Ok(ExitCode::SUCCESS)
    }
}

impl Entry {
    fn of(version: &Version, cache: &Cache) -> Self {
        let about = version.about.as_ref();
        Self {
            source: shown(version.source()).to_string(),
            shared: about.is_some_and(|about| about.shared),
            pinned: cache.is_pinned(version),
            amount: about
                .and_then(|about| Some(about.contents.as_ref()?.amount))
                .unwrap_or_default(),
        }
    }
}

impl Warm {
    pub fn run(self, config: &Config) -> Result<ExitCode> {
        if self.pin {
            require_root("--pin")?;
        }
        if self.here {
            return Row::print_for_other_host(self.on_this_node(config));
        }
        if !config.enabled {
            return Err(Problem::new("sstage is switched off here")
                .hint("an admin can set enabled = true in sstage.toml"));
        }
        if geteuid().is_root() && config.cache.account.is_none() {
            let alone = Problem::new("this warms the cache for root's own jobs only, as cache.account is not set")
                .hint("to warm it for other users, name an unprivileged account under [cache] in sstage.toml");
            eprintln!("{}", alone.as_warning());
        }
        let flags = if self.mount { &["cache", "warm", "mount"][..] } else { &["cache", "warm"] };
        let option = |(index, path): (usize, &PathBuf)| {
            self.selection.option(path, &format!("warm{index}"), flags)
        };
        let mut options =
            self.sources.iter().enumerate().map(option).collect::<Result<Vec<_>>>()?;
        options.extend(self.selection.exclude_options());

        let (mut rows, mut by_partition) = (Vec::new(), BTreeMap::<String, Vec<String>>::new());
        for node in chosen(config, self.nodes.as_deref(), is_of_default_partition)? {
            match node.require_in_service() {
                Ok(()) => by_partition
                    .entry(node.partitions_to_try().remove(0))
                    .or_default()
                    .push(node.name),
                Err(problem) => rows.push(Row::new(node.name, Err(problem))),
            }
        }
        for (partition, nodes) in by_partition {
            rows.extend(self.by_one_job(config, &options, &partition, nodes)?);
        }
        let text = |entry: &Entry| {
            let users = if entry.shared { "all users" } else { "your jobs only" };
            let pinned = if entry.pinned { ", and pinned" } else { "" };
            format!("{} ({}) is warm for {users}{pinned}", entry.source, entry.amount)
        };
        Ok(report(&rows, self.json, text))
    }

    fn by_one_job(
        &self,
        config: &Config,
        options: &[OsString],
        partition: &str,
        nodes: Vec<String>,
    ) -> Result<Vec<Row>> {
        let mut job =
            on_nodes::job(config, &nodes.iter().map(String::as_str).collect::<Vec<_>>(), partition);
        on_nodes::lend_credentials(job.args(options));
        let arguments = ["cache", "warm", "--here"].into_iter().chain(self.pin.then_some("--pin"));
        let arguments: Vec<OsString> = arguments.map(Into::into).collect();
        let echo = |line: &str| eprintln!("{}", shown(line));
        let mut rows: Vec<Row> =
            srun::run(job, &arguments, &compress(&nodes), Patience::ENDLESS, echo)?.answers;
        for node in nodes {
            if !rows.iter().any(|row| row.node == node) {
                rows.push(Row::new(
                    node,
                    Err(Problem::new("the job that warms the cache failed, as said above").hint("mend that, or leave out the node that is named there; what was copied is not read again")),
                ));
            }
        }
        Ok(rows)
    }

    fn on_this_node(&self, config: &Config) -> Result<Vec<Entry>> {
        let job: Option<JobId> = std::env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
        let entries = in_cache(config, |(node, _), cache| {
            let (mut versions, uses) = (cache.versions()?, cache.uses()?);
            versions.retain(|version| {
                uses.iter().any(|(used, by)| Some(*by) == job && *used == version.id.to_string())
            });
            let lock = self.pin.then(|| node.lock()).transpose()?;
            cache.require_room_for(&versions)?;
            if let Some(lock) = lock {
                versions.iter().try_for_each(|version| cache.pin(version, &lock))?;
            }
            Ok(versions.iter().map(|version| Entry::of(version, cache)).collect::<Vec<_>>())
        })?;
        let nothing = || {
            Problem::new("nothing came into the cache")
                .hint("an admin must run `sstage doctor` there")
        };
        Some(entries).filter(|entries| !entries.is_empty()).ok_or_else(nothing)
    }
}

fn is_of_default_partition(node: &Worker) -> bool {
    let chosen = std::env::var("SLURM_PARTITION");
    chosen.map_or(node.is_in_default_partition, |chosen| node.partitions.contains(&chosen))
}

/// The nodes that `list` names, or else those in service that `is_default` picks.
fn chosen(
    config: &Config,
    list: Option<&str>,
    is_default: fn(&Worker) -> bool,
) -> Result<Vec<Worker>> {
    let mut nodes = on_nodes::look_up(config, list)?;
    if list.is_none() {
        let away: Vec<_> = nodes
            .iter()
            .filter(|node| is_default(node) && node.require_in_service().is_err())
            .map(|node| &node.name)
            .collect();
        if !away.is_empty() {
            eprintln!(
                "{}",
                Problem::new(format!("left out, as not in service: {}", compress(&away)))
                    .as_warning()
            );
        }
        nodes.retain(|node| is_default(node) && node.require_in_service().is_ok());
    }
    let none = || Problem::new("no node is there to ask").hint("name some with --nodes");
    Some(nodes).filter(|nodes| !nodes.is_empty()).ok_or_else(none)
}

impl Unpin {
    pub fn run(self, config: &Config) -> Result<ExitCode> {
        require_root("sstage cache unpin")?;
        if self.here {
            return Row::print_for_other_host(self.on_this_node(config));
        }
        let mut arguments: Vec<OsString> =
            ["cache", "unpin", "--here", "--"].map(Into::into).into();
        for path in &self.sources {
            arguments.push(if is_url(path) {
                path.into()
            } else {
                std::path::absolute(path).on("find", path)?.into()
            });
        }
        let nodes = chosen(config, self.nodes.as_deref(), |_| true)?;
        let patience = Patience { waits_in_queue: true, limit: TIME_TO_UNPIN };
        let answers =
            on_nodes::ask_each(config, &nodes, Worker::require_in_service, &arguments, patience)?;
        let row = |(node, answer): (Worker, Result<Row>)| {
            answer.unwrap_or_else(|problem| Row::new(node.name, Err(problem)))
        };
        let rows: Vec<Row> = nodes.into_iter().zip(answers).map(row).collect();
        if rows.iter().all(|row| row.entries.is_empty() && row.error.is_none()) {
            let none = Problem::new("no such source is pinned on those nodes")
                .hint("`sstage cache list` on a node shows its pins");
            eprintln!("{}", none.as_warning());
        }
        Ok(report(&rows, self.json, |entry| format!("{} is no longer pinned", entry.source)))
    }

    fn on_this_node(&self, config: &Config) -> Result<Vec<Entry>> {
        // The cache knows a source by its real path, which may be gone by now.
        let real = |path: &PathBuf| {
            let resolved = |above: &Path| {
                Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?))
            };
            path.ancestors().find_map(resolved)
        };
        let names: Vec<PathBuf> =
            self.sources.iter().cloned().chain(self.sources.iter().filter_map(real)).collect();
        in_cache(config, |(node, _), cache| {
            let (lock, mut versions) = (node.lock()?, cache.versions()?);
            versions.retain(|version| {
                names.iter().any(|name| name == Path::new(version.source()))
                    && cache.is_pinned(version)
            });
            versions
                .iter()
                .map(|version| cache.unpin(version, &lock).map(|()| Entry::of(version, cache)))
                .collect()
        })
    }
}

/// Each line once, after the nodes of which it is true.
fn report(rows: &[Row], is_json: bool, text: impl Fn(&Entry) -> String) -> ExitCode {
    if is_json {
        print(&message::json(&rows));
    } else {
        let mut lines: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for row in rows {
            row.entries
                .iter()
                .for_each(|entry| lines.entry(text(entry)).or_default().push(&row.node));
        }
        lines.iter().for_each(|(line, nodes)| {
            print(&shown(&format!("{}: {line}", compress(nodes))).to_string())
        });
    }
    let problems =
        on_nodes::by_problem(rows.iter().filter_map(|row| Some((&*row.node, row.error.as_ref()?))));
    problems.iter().for_each(|problem| eprintln!("{}", problem.as_error()));
    if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
