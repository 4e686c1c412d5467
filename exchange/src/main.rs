//! The worker through which a job's nodes pass a source among themselves. It runs as the job's user.
//!
//! Its `server` hands what is on `offer` to the `peers` whose keys `tls` knows. One node makes each
//! source's `listing`, and every node its own `copy`, from `pieces` that `queues` give a reader to.

mod archives;
mod changes;
mod copy;
mod listing;
mod offer;
mod peers;
mod pieces;
mod queues;
mod server;
mod session;
#[cfg(test)]
mod tests;
mod tls;

fn main() {
    sstage_sys::process::keep_freed_buffers();
    sstage_worker::lasting::serve::<session::Session>();
    eprintln!("sstage: error: this program is for sstage's helpers to run");
    std::process::exit(2);
}
