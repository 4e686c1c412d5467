//! Ends the program when the caller is gone or a signal asks, once its uploads are aborted.

use std::io::stdin;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::sync::watch;

use sstage_base::message::{Context, Result};

/// Slurm's SIGKILL follows its SIGTERM after 30 s by default.
const TIME_TO_ABORT: Duration = Duration::from_secs(20);

static IS_ENDING: LazyLock<watch::Sender<bool>> = LazyLock::new(|| watch::Sender::new(false));

/// The program waits for this to be dropped before it exits.
pub struct Delay(watch::Receiver<bool>);

impl Delay {
    /// `None` if it is too late.
    pub fn new() -> Option<Self> {
        Some(IS_ENDING.subscribe()).filter(|is_ending| !*is_ending.borrow()).map(Self)
    }

    pub async fn until_ending(&mut self) {
        let _ = self.0.wait_for(|is_ending| *is_ending).await;
    }
}

/// It must run before any other thread starts, as they inherit the blocked signals.
pub fn watch() -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block().doing("block signals")?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC).doing("await signals")?;
    let wait = move || {
        let caller = stdin();
        // A hang-up is reported without being asked for.
        let mut events = [
            PollFd::new(signals.as_fd(), PollFlags::POLLIN),
            PollFd::new(caller.as_fd(), PollFlags::empty()),
        ];
        while poll(&mut events, PollTimeout::NONE) == Err(Errno::EINTR) {}
        exit()
    };
    std::thread::Builder::new().spawn::<_, ()>(wait).map(drop).doing("start a thread")
}

pub fn exit() -> ! {
    IS_ENDING.send_replace(true);
    let began = Instant::now();
    while IS_ENDING.receiver_count() > 0 && began.elapsed() < TIME_TO_ABORT {
        std::thread::sleep(Duration::from_millis(10));
    }
    sstage_sys::process::exit_now(0)
}
