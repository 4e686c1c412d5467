//! The variables in which a request travels. Slurm passes on all that begin with `SLURM_`, even
//! under `--export=NIL`.

pub const REQUEST: &str = "SLURM_SSTAGE_REQUEST";
/// Marks the barrier's own srun.
pub const IS_BARRIER: &str = "SLURM_SSTAGE_BARRIER";
/// The job and step whose tasks were launched before their barrier was passed.
pub const LAUNCHED_EARLY: &str = "SLURM_SSTAGE_LAUNCHED_EARLY";
/// Names the file that lists the barriers which the job has passed.
pub const PASSED: &str = "SLURM_SSTAGE_PASSED";
/// The job's `--storage-checks`.
pub const CHECKS: &str = "SLURM_SSTAGE_CHECKS";
/// Our own `--container-mounts`, as Apptainer's binds.
pub const MOUNTS: &str = "SLURM_SSTAGE_MOUNTS";

/// The request of a later component of a heterogeneous job.
pub fn request_of_group(group: usize) -> String {
    format!("{REQUEST}_HET_GROUP_{group}")
}

/// Where sbatch and salloc show what they gave to the prolog.
pub fn control_copy() -> String {
    format!("SLURM_SPANK_{}", sstage_site::request::CONTROL_VARIABLE)
}

/// Whether `name` is Slurm's own memory of one of our options, which would act as that option.
pub fn is_remembered_option(name: &str) -> bool {
    name.trim_start_matches("SLURM_SPANK_").starts_with("_SLURM_SPANK_OPTION_sstage_")
}

/// Whether `name` belongs to the request of the job in which a client runs.
pub fn is_of_enclosing_job(name: &str) -> bool {
    name.starts_with("SLURM_SSTAGE_") || name == control_copy()
}
