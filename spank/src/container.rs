//! Gets the job's scratch into its containers.

use std::path::Path;

use slurm_spank::SpankHandle;
use sstage::message::Result;

pub fn set_environment(_: &SpankHandle, _scratch: &Path) -> Result<()> {
    Ok(())
}
