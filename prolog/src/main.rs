//! The worker prolog. Slurm runs it once for a job, and the plugin once for each task that needs it.

mod job;
mod relay;
mod resume;
mod task;

use sstage_state::task::FOR_TASK;

fn main() {
    let is_for_task = std::env::args_os().nth(1).is_some_and(|argument| argument == FOR_TASK);
    sstage_node::hook::never_fail(if is_for_task { task::run } else { job::run });
}
