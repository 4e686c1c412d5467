//! The SPANK plugin: the life of a job, in order. It leaves all work that could block to child
//! processes, and its only thread is the one with which srun follows a barrier.
#![allow(unsafe_code)]

mod barrier;
mod carry;
mod checker;
mod client;
mod container;
mod job_script;
mod leaked_pipes;
mod mounts_option;
mod private;
mod progress;
mod slurm;
mod step;
mod submission;
mod task;

use slurm_spank::Context::{Allocator, JobScript, Local, Remote};

slurm::hooks! {
    // sbatch, salloc and srun, as the user.
    slurm_spank_init: Allocator | Local => client::offer_options, Remote => step::begin;
    slurm_spank_init_post_opt: Allocator | Local => client::make_request, Remote => step::set_environment;
    slurm_spank_local_user_init: Local => client::wait_for_all_nodes;
    slurm_spank_exit: Allocator => submission::finish_at_exit;

    // Each node, as root, before the job's first step there.
    slurm_spank_job_prolog: JobScript => job_script::prolog;

    // Each step, as the user.
    slurm_spank_user_init: Remote => container::hide_scratch_if_unseen;

    // Each task, as root and then as the user.
    slurm_spank_task_init_privileged: Remote => task::start_helper;
    slurm_spank_task_init: Remote => task::wait_for_data;

    // Each task, as root, when it has ended.
    slurm_spank_task_exit: Remote => task::note_failure;

    // Each node, as root, when the job is over.
    slurm_spank_job_epilog: JobScript => job_script::epilog;
}
