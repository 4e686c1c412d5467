//! The checks made at submission.

use sstage::config::Config;
use sstage::request::Request;

/// The findings have been printed.
pub struct Refused;

pub fn check(_: &Request, _: &Config) -> Result<(), Refused> {
    Ok(())
}
