//! The end of a job on a node: results go home, scratch is freed, and `/tmp` is swept.

mod collector;
mod end;
mod eviction;
mod fetch;
mod fullness;
mod inputs;
mod kept;
mod leftovers;
mod mounts;
mod reminder;
mod results;
#[cfg(test)]
mod tests;
mod tmp;

pub use collector::{collect_later, holds_more_than};
pub use end::{End, end_job, report_no_results};
pub use fetch::Fetched;
pub use fullness::{is_too_full_for_tmp, require_within_max_kept, say_what_fills, what_fills};
pub use kept::{Kept, Note};
pub use leftovers::{Asking, collect, find};
pub use results::Holding;
use sstage_sys::spawn::{self, Registered};
pub use tmp::Sweep;

pub const PROGRAMS: &[Registered] = &[
    sstage_sys::spawn::register::<mounts::Mounts>(),
    spawn::register::<collector::Collector>(),
    spawn::register::<crate::scratch::EmptyTrash>(),
    spawn::register::<reminder::Reminder>(),
    spawn::register::<inputs::FreeInputs>(),
    sstage_worker::register::<crate::stage_out::CopyOut>(),
    sstage_worker::register::<crate::stage_out::job_log::UseJobLog>(),
    sstage_worker::register::<fetch::Fetch>(),
    sstage_worker::register::<tmp::Gather>(),
    sstage_worker::register::<tmp::Delete>(),
];
