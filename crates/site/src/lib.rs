//! What the site has set up, and what a job asks of it.

pub mod config;
pub mod container;
pub mod image;
pub mod request;
pub mod submission;
pub mod url_access;
pub mod volume;
