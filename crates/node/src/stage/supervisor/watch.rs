//! Watches over a copy for which no task waits.

use serde::{Deserialize, Serialize};

use super::wait::wait;
use crate::stage_out::job_log::JobLog;
use crate::transfer::CopyDir;
use sstage_base::message::{Problem, Result, listed, shown};
use sstage_state::{Job, Node};
use sstage_sys::channel::Channel;
use sstage_sys::spawn::Program;

/// Starts a killed supervisor again, and tells the job's log how the copy ended.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    pub node: Node,
    pub job: Job,
    pub copy: CopyDir,
    /// Every node tells of a failure, and only the first of a success.
    pub is_first_node: bool,
}

impl Program for Watch {
    fn main(self, _: Channel) -> Result<()> {
        let outcome = wait(&self.node, &self.job, &self.copy, None, |_| Ok(()));
        if self.job.is_ending() {
            return Ok(());
        }
        let (record, items) = (self.job.record()?, self.copy.status()?.items);
        let places: Vec<String> = items.iter().map(|item| item.dest.to_string()).collect();
        let (node, places) =
            (shown(&*record.job.node), listed(places.iter().map(String::as_str).collect()));
        let lines = match outcome {
            Ok(summary) if self.is_first_node => {
                let warnings = summary.warnings.iter().map(Problem::as_warning);
                warnings
                    .chain([format!(
                        "sstage: node {node} now reads {places} from its own disk: {summary}"
                    )])
                    .collect()
            }
            Ok(_) => Vec::new(),
            Err(problem) => vec![
                problem
                    .within(format_args!("node {node} goes on reading {places} from the source"))
                    .as_warning(),
            ],
        };
        if record.log.is_some() && !lines.is_empty() {
            JobLog::of(&record).tell(&lines.join("\n"));
        }
        Ok(())
    }
}
