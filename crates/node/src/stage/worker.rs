//! The user's side of a copy: a child that does one piece of work and reports to the supervisor.

use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use sstage_base::amount::Amount;
use sstage_base::amount::Space;
use sstage_base::message::Result;
use sstage_files::copy::{BLOCK, Control, Hooks, Progress};
use sstage_files::walk::lock;
use sstage_sys::channel::{Channel, Received};
use sstage_sys::{Unprivileged, process};

const REPORT_EVERY: Duration = Duration::from_millis(50);

/// What a worker may use. The supervisor sends one first, and another whenever it changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    pub requests: Option<u64>,
    pub bandwidth: Option<u64>,
    pub room: Space,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Beat {
    pub done: Amount,
    pub activity: u64,
    /// The most requests that it may have in flight, until it obeys another allowance.
    pub requests: u64,
    /// All that it has asked for. Past its allowance, it waits for more.
    pub wanted: Space,
    /// About how much of that the disk already counts as taken.
    pub filled: Space,
}

#[derive(Serialize, Deserialize)]
pub enum Report<T> {
    Beat(Beat),
    Done(Result<T>),
}

/// What the work gets. As [`Hooks`], it holds a copy within its allowance.
pub struct Desk {
    pub control: Control,
    pub as_user: Unprivileged,
    /// Files found or moved, which the copy engine does not count.
    noted: Mutex<u64>,
    room: Mutex<Books>,
    allowed_more: Condvar,
    channel: Mutex<Channel>,
}

#[derive(Clone, Copy, Default)]
struct Books {
    wanted: Space,
    allowed: Space,
    requests: u64,
}

pub fn serve<T: Serialize>(
    as_user: Unprivileged,
    mut orders: Channel,
    work: impl FnOnce(&Desk) -> Result<T>,
) {
    let (Ok(socket), Some(allowance)) = (orders.as_fd().try_clone_to_owned(), orders.wait()) else {
        return;
    };
    let (control, noted, room, allowed_more) = Default::default();
    let desk =
        Desk { control, as_user, noted, room, allowed_more, channel: Mutex::new(socket.into()) };
    desk.obey(allowance);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            loop {
                match orders.receive(REPORT_EVERY) {
                    Received::Message(allowance) => desk.obey(allowance),
                    Received::Nothing => {}
                    Received::Closed => process::exit_now(1),
                }
                desk.beat();
            }
        });
        // The scope would wait for that thread for ever, so a panic must not unwind through it.
        if let Ok(result) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&desk))) {
            desk.beat();
            lock(&desk.channel).send(&Report::Done(result));
        }
        process::exit_now(0)
    })
}

impl Desk {
    /// Counts a file as progress, and returns how many there were so far.
    pub fn note_file(&self) -> u64 {
        let mut noted = lock(&self.noted);
        *noted += 1;
        *noted
    }

    fn obey(&self, allowance: Allowance) {
        if let Some(requests) = allowance.requests {
            self.control.set_max_requests(requests as usize);
        }
        self.control.set_bandwidth(allowance.bandwidth);
        let mut books = lock(&self.room);
        (books.allowed, books.requests) = (allowance.room, allowance.requests.unwrap_or(0));
        self.allowed_more.notify_all();
    }

    fn beat(&self) {
        // Taken first, so that beats arrive in the order in which they were measured.
        let channel = lock(&self.channel);
        let Progress { files, bytes, filled_bytes, activity, .. } = self.control.progress();
        let (noted, Books { wanted, allowed, requests }) = (*lock(&self.noted), *lock(&self.room));
        // Space is asked for before it is filled, long before for a big file.
        let inodes = wanted.inodes.min(allowed.inodes);
        let filled = filled_bytes.saturating_add(inodes.saturating_mul(BLOCK));
        channel.send(&Report::<()>::Beat(Beat {
            filled: Space { bytes: filled.min(wanted.bytes).min(allowed.bytes), inodes },
            done: Amount { files: files + noted, bytes },
            activity: activity + noted,
            requests: requests.max(self.control.in_flight() as u64),
            wanted,
        }));
    }
}

impl Hooks for Desk {
    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        let mut books = lock(&self.room);
        books.wanted = books.wanted + Space { bytes, inodes };
        let wanted = books.wanted;
        if !wanted.fits_in(books.allowed) {
            drop(books);
            self.beat();
            // If there is no more room, the supervisor ends this process.
            drop(
                self.allowed_more
                    .wait_while(lock(&self.room), |books| !wanted.fits_in(books.allowed)),
            );
        }
        Ok(())
    }
}
