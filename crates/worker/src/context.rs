//! The worker's side: it keeps the work within its quota, and reports on it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use serde::Serialize;

use crate::messages::{FromWorker, Heartbeat, Quota, VolumeLimits};
use sstage_base::amount::{Amount, Space};
use sstage_base::message::Result;
use sstage_base::stored::Bytes;
use sstage_files::copy::{BLOCK, Control, Hooks, Progress};
use sstage_files::walk::{self, lock};
use sstage_sys::channel::{Channel, Received};
use sstage_sys::{Unprivileged, process};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);

/// What the work gets. As [`Hooks`], it holds a copy within the space of its quota.
pub struct WorkerContext {
    pub control: Control,
    pub as_user: Unprivileged,
    usage: Mutex<Usage>,
    quota_changed: Condvar,
    supervisor: Option<Mutex<Channel>>,
}

#[derive(Default)]
struct Usage {
    quota: Quota,
    wanted: Space,
    volume: Option<Bytes>,
    /// Files found or moved, which the copy engine does not count.
    noted_files: u64,
    noted_waits: u64,
}

/// Returns once the supervisor has the result. If that goes away sooner, it ends the process.
pub fn serve<T: Serialize>(
    as_user: Unprivileged,
    mut supervisor: Channel,
    quota: Quota,
    work: impl FnOnce(&WorkerContext) -> Result<T>,
) -> Result<()> {
    let context = WorkerContext {
        supervisor: Some(Mutex::new(Channel::of(&supervisor)?)),
        ..WorkerContext::unsupervised(as_user)
    };
    context.obey(quota);
    walk::prepare_descriptors();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|threads| {
        threads.spawn(|| {
            loop {
                match supervisor.receive(HEARTBEAT_INTERVAL) {
                    Received::Message(quota) => context.obey(quota),
                    Received::Nothing => {}
                    Received::Closed if is_done.load(SeqCst) => break,
                    Received::Closed => process::exit_now(1),
                }
                context.send_heartbeat();
            }
        });
        // The scope would wait for that thread for ever, so a panic must not unwind through it.
        let work = std::panic::AssertUnwindSafe(|| work(&context));
        let (Ok(result), Some(channel)) = (std::panic::catch_unwind(work), &context.supervisor)
        else {
            process::exit_now(0)
        };
        context.send_heartbeat();
        is_done.store(true, SeqCst);
        lock(channel).send(&FromWorker::Done(result));
    });
    Ok(())
}

impl WorkerContext {
    /// For a command that a user runs, which does the work in its own process.
    pub fn unsupervised(as_user: Unprivileged) -> Self {
        let (control, usage, quota_changed) = Default::default();
        Self { control, as_user, usage, quota_changed, supervisor: None }
    }

    /// Counts a file as progress, and returns how many there were so far.
    pub fn note_file(&self) -> u64 {
        let mut usage = lock(&self.usage);
        usage.noted_files += 1;
        usage.noted_files
    }

    /// Counts as progress a wait for another process, which is watched for stalls itself.
    pub fn note_wait(&self) {
        lock(&self.usage).noted_waits += 1;
    }

    /// Holds `control` to a volume's limits from now on. It waits until there is a share to have.
    pub fn use_volume(&self, limits: Option<&VolumeLimits>) {
        let mut usage = lock(&self.usage);
        usage.volume = limits.map(|limits| limits.path.clone());
        if limits.is_none() || !usage.quota.is_shared {
            return self.limit(limits);
        }
        drop(usage);
        self.wait_until(|usage| usage.share().inspect(|share| self.limit(Some(share))).is_some());
    }

    fn limit(&self, limits: Option<&VolumeLimits>) {
        let requests = limits.and_then(|limits| limits.requests);
        self.control.set_max_requests(requests.map_or(usize::MAX, |count| count as usize));
        self.control.set_bandwidth(limits.and_then(|limits| limits.bandwidth));
    }

    fn obey(&self, quota: Quota) {
        let mut usage = lock(&self.usage);
        usage.quota = quota;
        usage.share().inspect(|share| self.limit(Some(share)));
        self.quota_changed.notify_all();
    }

    /// If the supervisor cannot grant it, it ends this process.
    fn wait_until(&self, is_granted: impl Fn(&Usage) -> bool) {
        self.send_heartbeat();
        drop(self.quota_changed.wait_while(lock(&self.usage), |usage| !is_granted(usage)));
    }

    fn send_heartbeat(&self) {
        // It is locked first, so that heartbeats arrive in the order in which they were measured.
        let Some(channel) = self.supervisor.as_ref().map(lock) else { return };
        let Progress { files, bytes, filled_bytes, activity, .. } = self.control.progress();
        let usage = lock(&self.usage);
        let (wanted, allowed) = (usage.wanted, usage.quota.space);
        // Space is asked for before it is filled, long before for a big file.
        let inodes = wanted.inodes.min(allowed.inodes);
        let filled = filled_bytes.saturating_add(inodes.saturating_mul(BLOCK));
        let requests = usage.share().and_then(|share| share.requests).unwrap_or(0);
        let heartbeat = Heartbeat {
            done: Amount { files: files + usage.noted_files, bytes },
            activity: activity + usage.noted_files + usage.noted_waits + walk::steps(),
            volume: usage.volume.clone(),
            requests: requests.max(self.control.in_flight() as u64),
            wanted,
            filled: Space { bytes: filled.min(wanted.bytes).min(allowed.bytes), inodes },
        };
        drop(usage);
        channel.send(&FromWorker::<()>::Heartbeat(heartbeat));
    }
}

impl Usage {
    fn share(&self) -> Option<&VolumeLimits> {
        let is_usable = |share: &&VolumeLimits| {
            self.volume.as_ref() == Some(&share.path) && !share.allow_nothing()
        };
        self.quota.share.as_ref().filter(is_usable)
    }
}

impl Hooks for WorkerContext {
    fn admit(&self, bytes: u64, inodes: u64) -> Result<()> {
        let mut usage = lock(&self.usage);
        usage.wanted = usage.wanted + Space { bytes, inodes };
        let wanted = usage.wanted;
        if !wanted.fits_in(usage.quota.space) {
            drop(usage);
            self.wait_until(|usage| wanted.fits_in(usage.quota.space));
        }
        Ok(())
    }
}
