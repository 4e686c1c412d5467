//! One copy's share of a volume's `max_requests` and `max_bandwidth`, which hold for a whole node.

use super::ledger::LedgerEntry;
use sstage_site::config::Volume;
use sstage_worker::VolumeLimits;

/// `None` if the volume has no limits.
pub fn limits_of(volume: &Volume) -> Option<VolumeLimits> {
    let (requests, bandwidth) =
        (volume.max_requests.map(|count| count.get().into()), volume.bandwidth());
    requests.or(bandwidth).map(|_| VolumeLimits { path: volume.path().into(), requests, bandwidth })
}

pub struct VolumeShare {
    whole: VolumeLimits,
    granted: VolumeLimits,
    /// What was granted before. A share that shrinks is handed on only once the worker has obeyed.
    earlier: VolumeLimits,
    workers_requests: u64,
}

impl VolumeShare {
    /// It has nothing until it is first updated.
    pub fn of(whole: VolumeLimits) -> Self {
        let nothing = |limit: Option<u64>| limit.and(Some(0));
        let granted = VolumeLimits {
            path: whole.path.clone(),
            requests: nothing(whole.requests),
            bandwidth: nothing(whole.bandwidth),
        };
        Self { whole, earlier: granted.clone(), granted, workers_requests: 0 }
    }

    pub fn granted(&self) -> &VolumeLimits {
        &self.granted
    }

    pub fn note_requests(&mut self, in_flight: u64) {
        self.workers_requests = in_flight;
    }

    /// Unless it `may_wait`, it takes its part before the others have let go of it.
    pub fn update(&mut self, others: &[LedgerEntry], may_wait: bool) {
        let is_sharer = |other: &&LedgerEntry| {
            other.volume.as_ref() == Some(&self.whole.path) && !other.is_frozen()
        };
        let share = |limit: Option<u64>, had: Option<u64>, held: fn(&LedgerEntry) -> u64| {
            let held =
                others.iter().filter(is_sharer).map(|other| if may_wait { held(other) } else { 0 });
            let fair = fair_share(limit?, held);
            // A worker that runs cannot be given nothing.
            Some(fair.max(had?.min(1)))
        };
        self.earlier = self.granted.clone();
        self.granted.requests =
            share(self.whole.requests, self.earlier.requests, |other| other.requests);
        self.granted.bandwidth =
            share(self.whole.bandwidth, self.earlier.bandwidth, |other| other.bandwidth);
    }

    /// `entry`, with what the other copies must leave to this one.
    pub fn added_to(&self, entry: LedgerEntry) -> LedgerEntry {
        let Self { granted, earlier, .. } = self;
        LedgerEntry {
            volume: Some(self.whole.path.clone()),
            requests: granted
                .requests
                .max(earlier.requests)
                .unwrap_or(0)
                .max(self.workers_requests),
            bandwidth: granted.bandwidth.max(earlier.bandwidth).unwrap_or(0),
            ..entry
        }
    }
}

/// An equal share of `limit`, as far as the others, who hold `held`, have let go of it.
fn fair_share(limit: u64, held: impl Iterator<Item = u64>) -> u64 {
    let (sharers, taken) =
        held.fold((1, 0u64), |(count, sum), one| (count + 1, sum.saturating_add(one)));
    (limit / sharers).max(1).min(limit.saturating_sub(taken))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_never_add_up_to_more_than_the_limit() {
        assert_eq!(fair_share(128, [].into_iter()), 128);
        assert_eq!(fair_share(128, [128].into_iter()), 0);
        assert_eq!(fair_share(128, [0].into_iter()), 64);
        assert_eq!(fair_share(2, [1, 0].into_iter()), 1);
        assert_eq!(fair_share(2, [1, 1].into_iter()), 0);
    }

    #[test]
    fn a_second_copy_gets_its_half_only_once_the_first_has_let_go() {
        let whole = VolumeLimits { path: "/pfs".into(), requests: Some(8), bandwidth: None };
        let [mut first, mut second] = [(); 2].map(|()| VolumeShare::of(whole.clone()));
        let posted = |share: &VolumeShare| {
            [share.added_to(LedgerEntry { ticked_ms: u64::MAX, ..LedgerEntry::default() })]
        };
        first.update(&[], true);
        let rounds = [8, 8, 4].map(|in_flight| {
            first.note_requests(in_flight);
            first.update(&posted(&second), true);
            second.update(&posted(&first), true);
            (first.granted.requests.unwrap(), second.granted.requests.unwrap())
        });
        assert_eq!(rounds, [(4, 0), (4, 0), (4, 4)]);
    }

    #[test]
    fn results_get_a_share_at_once_even_when_others_hold_all() {
        let whole = VolumeLimits { path: "/pfs".into(), requests: Some(2), bandwidth: None };
        let volume = Some(whole.path.clone());
        let other =
            LedgerEntry { volume, requests: 1, ticked_ms: u64::MAX, ..LedgerEntry::default() };
        let granted = [true, false].map(|may_wait| {
            let mut share = VolumeShare::of(whole.clone());
            share.update(&[other.clone(), other.clone()], may_wait);
            share.granted.requests
        });
        assert_eq!(granted, [Some(0), Some(1)]);
    }
}
