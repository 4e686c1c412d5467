//! Carries values from a copy's supervisor to the barrier, by way of the plugin, and the answers back.

use std::time::Duration;

use sstage_base::message::Result;
use sstage_state::task::{Event, Gathered};
use sstage_sys::Descriptor;
use sstage_sys::channel::{Channel, Received};

pub struct Relay {
    supervisor: Option<Channel>,
}

impl Relay {
    /// The descriptor is the supervisor's end. If none gets it, this node leaves the rounds.
    pub fn new(gathers: bool) -> Result<(Self, Option<Descriptor>)> {
        let (supervisor, far) = gathers.then(Channel::pair_to_send).transpose()?.unzip();
        Ok((Self { supervisor }, far))
    }

    /// If a value has come, it returns only once the barrier has answered.
    pub fn pass_on(&mut self, plugin: &mut Channel) {
        let Some(supervisor) = &mut self.supervisor else { return };
        match supervisor.receive(Duration::from_millis(1)) {
            Received::Nothing => {}
            Received::Message(value) => {
                let answer =
                    plugin.send(&Event::Gather(value)).then(|| plugin.wait::<Option<Gathered>>());
                supervisor.send(&answer.flatten().flatten());
            }
            Received::Closed => {
                plugin.send(&Event::Leave);
                self.supervisor = None;
            }
        }
    }
}
