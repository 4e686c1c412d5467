//! A worker in a program of its own, which takes one order after another and keeps what it has
//! between them, such as a socket that it listens on.

use std::marker::PhantomData;
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::supervise::{Silence, watch};
use crate::{Identity, Monitor, Quota, Timeouts, WorkerContext, context};
use sstage_base::message::{Problem, ProblemKind, Result};
use sstage_sys::cgroup::TaskCgroup;
use sstage_sys::channel::{Channel, Received};
use sstage_sys::spawn::{self, Child, Program, Registered};
use sstage_sys::{Descriptor, Owner, Unprivileged, command};

const SILENCE: Duration = Duration::from_secs(15);

/// The supervisor's end. The worker is killed when this is dropped.
pub struct LastingWorker<O> {
    child: Child,
    silence: Silence,
    orders: PhantomData<O>,
}

#[derive(Serialize, Deserialize)]
struct Message<O> {
    order: O,
    quota: Quota,
    /// Each order has its own, so that no late quota can be taken for the next order.
    channel: Descriptor,
}

impl<O: Serialize> LastingWorker<O> {
    /// The `main` of `program` calls [`serve`].
    pub fn start(program: &Path, owner: &Owner, cgroup: Option<TaskCgroup>) -> Result<Self> {
        let silence = if cgroup.is_some() { Silence::Suspension } else { Silence::Death(SILENCE) };
        let mut child =
            Child::start_in(command::clean(program), &Start(Identity::new(owner, cgroup)))?;
        match child.channel.receive(SILENCE) {
            Received::Message(()) => Ok(Self { child, silence, orders: PhantomData }),
            _ => Err(Problem::new("its process did not start")),
        }
    }

    /// `doing` is as for [`crate::Work`].
    pub fn run<T: DeserializeOwned>(
        &mut self,
        order: O,
        doing: &str,
        timeouts: Timeouts,
        monitor: &mut dyn Monitor,
    ) -> Result<T> {
        let (mut near, channel) = Channel::pair_to_send()?;
        spawn::send(&self.child.channel, &Message { order, quota: monitor.quota(), channel })
            .map_err(|problem| problem.of_kind(ProblemKind::Interrupted))?;
        watch(&mut near, doing, timeouts, self.silence, monitor)
    }
}

#[derive(Serialize, Deserialize)]
struct Start(Identity);

type Serve = fn(Channel, Unprivileged) -> Result<()>;
static SERVE: std::sync::OnceLock<Serve> = std::sync::OnceLock::new();

impl Program for Start {
    fn main(self, supervisor: Channel) -> Result<()> {
        match self.0.assume()?.zip(SERVE.get()) {
            Some((as_user, serve)) if supervisor.send(&()) => serve(supervisor, as_user),
            _ => Ok(()),
        }
    }
}

/// What a lasting worker does. It is made only once the process is the user.
pub trait Orders: Default {
    type Order: DeserializeOwned;

    fn run(&mut self, order: Self::Order, context: &WorkerContext) -> Result<serde_json::Value>;
}

/// The whole of the program's `main`. It returns only if no supervisor started the process.
pub fn serve<W: Orders>() {
    const PROGRAMS: &[Registered] = &[spawn::register::<Start>()];
    SERVE.get_or_init(|| {
        |mut supervisor, as_user| {
            let mut worker = W::default();
            while let Some(Message { order, quota, channel }) = spawn::receive(&mut supervisor) {
                let channel = Channel::of(channel)?;
                context::serve(as_user, channel, quota, |context| worker.run(order, context))?;
            }
            sstage_sys::process::exit_now(0)
        }
    });
    spawn::run_if_child(&[PROGRAMS]);
}
