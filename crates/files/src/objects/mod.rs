//! Reaches object stores by way of the program `objects`, which alone links their clients. It runs
//! as whoever runs this, and finds their credentials.

pub mod messages;
mod store;

pub use messages::{Object, Opening};
pub use store::{Put, Store};
