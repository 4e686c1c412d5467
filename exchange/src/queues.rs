//! Which node each missing piece is to come from, and when a node has taken too long.
//!
//! A piece's owner reads it from the source. Every node has the same order of stand-ins for it, so
//! those that give up on the owner turn to the same node, and the source is read only once more.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::peers::PATIENCE;

/// All `nodes`, in the order in which they are asked for the piece or page with this `number`.
pub fn readers(owner: usize, number: usize, nodes: usize) -> impl Iterator<Item = usize> {
    let stand_in = move |step| (owner + 1 + (number + step) % (nodes - 1)) % nodes;
    std::iter::once(owner).chain((0..nodes - 1).map(stand_in))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Piece {
    pub number: usize,
    pub owner: usize,
}

#[derive(Clone, Default)]
struct Queue {
    waiting: BTreeSet<Piece>,
    /// With those that are being fetched or read.
    unfinished: usize,
    is_skipped: bool,
}

pub struct Queues {
    rank: usize,
    by_node: Vec<Queue>,
    /// The other nodes for which pieces wait. Each node begins at its neighbour, to spread the load.
    turns: VecDeque<usize>,
    unfinished: usize,
    /// How many more nodes must finish before half have.
    until_half: usize,
    began: Instant,
    owners_due: Option<Instant>,
    stand_ins_due: Instant,
    /// No piece has been moved to a stand-in.
    pub is_direct: bool,
}

impl Queues {
    pub fn new(
        rank: usize,
        nodes: usize,
        missing: impl Iterator<Item = Piece>,
        began: Instant,
    ) -> Self {
        let mut by_node = vec![Queue::default(); nodes];
        for piece in missing {
            by_node[piece.owner].waiting.insert(piece);
            by_node[piece.owner].unfinished += 1;
        }
        let has_pieces = |node: &usize| by_node[*node].unfinished > 0;
        Self {
            rank,
            turns: (rank + 1..nodes).chain(0..rank).filter(has_pieces).collect(),
            unfinished: by_node.iter().map(|queue| queue.unfinished).sum(),
            until_half: (0..nodes).filter(has_pieces).count().div_ceil(2),
            by_node,
            began,
            owners_due: None,
            stand_ins_due: began,
            is_direct: true,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    pub fn is_skipped(&self, node: usize) -> bool {
        self.by_node[node].is_skipped
    }

    /// With the node to ask.
    pub fn next_to_fetch(&mut self) -> Option<(usize, Piece)> {
        let node = self.turns.pop_front()?;
        let waiting = &mut self.by_node[node].waiting;
        let piece = waiting.pop_first()?;
        self.turns.extend((!waiting.is_empty()).then_some(node));
        Some((node, piece))
    }

    /// A node that falls behind gives up on itself, as the others do, and fetches its own pieces.
    pub fn next_to_read(&mut self, now: Instant) -> Option<Piece> {
        let next = *self.by_node[self.rank].waiting.first()?;
        if next.owner == self.rank && self.is_overdue(self.rank, next, now) {
            self.skip(self.rank, now);
        }
        self.by_node[self.rank].waiting.pop_first()
    }

    pub fn finish(&mut self, node: usize, now: Instant) {
        self.unfinished -= 1;
        self.by_node[node].unfinished -= 1;
        if self.by_node[node].unfinished == 0 && self.owners_due.is_none() {
            self.until_half = self.until_half.saturating_sub(1);
            self.owners_due = (self.until_half == 0).then(|| now + self.grace(now) / 2);
        }
    }

    /// Puts back a piece that `node` has yet to read. True if that node is given up on for it.
    pub fn put_back(&mut self, node: usize, piece: Piece, now: Instant) -> bool {
        let is_overdue = !self.is_skipped(node) && self.is_overdue(node, piece, now);
        if is_overdue {
            self.skip(node, now);
        }
        self.queue_again(node, piece);
        is_overdue
    }

    /// Gives `piece` and the node's other pieces to their stand-ins.
    pub fn give_up_on(&mut self, node: usize, piece: Piece, now: Instant) {
        self.skip(node, now);
        self.queue_again(node, piece);
    }

    /// The measure is the middle node, since a source that is slow for all is no one's fault.
    fn is_overdue(&self, node: usize, piece: Piece, now: Instant) -> bool {
        self.owners_due.is_some_and(|due| now > due)
            && (node == piece.owner || now > self.stand_ins_due)
    }

    fn grace(&self, now: Instant) -> Duration {
        2 * PATIENCE + (now - self.began)
    }

    fn skip(&mut self, node: usize, now: Instant) {
        if std::mem::replace(&mut self.by_node[node].is_skipped, true) {
            return;
        }
        (self.stand_ins_due, self.is_direct) = (now + self.grace(now), false);
        self.turns.retain(|other| *other != node);
        for piece in std::mem::take(&mut self.by_node[node].waiting) {
            self.queue_again(node, piece);
        }
    }

    fn queue_again(&mut self, from: usize, piece: Piece) {
        let mut readers = readers(piece.owner, piece.number, self.by_node.len());
        let to = readers.find(|node| !self.is_skipped(*node)).unwrap_or(self.rank);
        self.by_node[from].unfinished -= 1;
        let queue = &mut self.by_node[to];
        self.turns.extend((to != self.rank && queue.waiting.is_empty()).then_some(to));
        queue.waiting.insert(piece);
        queue.unfinished += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queues(rank: usize, nodes: usize, began: Instant) -> Queues {
        Queues::new(
            rank,
            nodes,
            (0..4 * nodes).map(|number| Piece { number, owner: number % nodes }),
            began,
        )
    }

    /// Where each piece came from, when the nodes in `lost` never answer.
    fn senders(rank: usize, nodes: usize, lost: &[usize]) -> Vec<usize> {
        let now = Instant::now();
        let (mut queues, mut senders) = (queues(rank, nodes, now), vec![usize::MAX; 4 * nodes]);
        while let Some((node, piece)) =
            queues.next_to_fetch().or_else(|| Some((rank, queues.next_to_read(now)?)))
        {
            if lost.contains(&node) {
                queues.give_up_on(node, piece, now);
            } else {
                assert_eq!(std::mem::replace(&mut senders[piece.number], node), usize::MAX);
                queues.finish(node, now);
            }
        }
        assert!(queues.is_finished());
        senders
    }

    #[test]
    fn all_nodes_turn_to_the_same_stand_ins_and_those_are_several() {
        let first = senders(0, 7, &[2, 3]);
        for rank in [1, 4, 5, 6] {
            assert_eq!(senders(rank, 7, &[2, 3]), first);
        }
        assert!(first.iter().skip(2).step_by(7).collect::<BTreeSet<_>>().len() > 2);
        assert_eq!(senders(1, 3, &[0, 2]), [1; 12]);
    }

    #[test]
    fn a_node_is_slow_only_beside_half_of_the_others() {
        let began = Instant::now();
        let (mut queues, hour) = (queues(0, 2, began), Duration::from_secs(3600));
        let is_slow = |queues: &mut Queues, after| {
            let (node, piece) = queues.next_to_fetch().unwrap();
            queues.put_back(node, piece, began + after)
        };
        assert!(!is_slow(&mut queues, hour));
        while queues.next_to_read(began + hour).is_some() {
            queues.finish(0, began + hour);
        }
        assert!(!is_slow(&mut queues, hour * 14 / 10) && is_slow(&mut queues, hour * 16 / 10));
        assert_eq!(std::iter::from_fn(|| queues.next_to_read(began + 9 * hour)).count(), 4);
    }

    #[test]
    fn a_slow_node_fetches_its_own_pieces() {
        let began = Instant::now();
        let mut queues = queues(0, 2, began);
        while let Some((node, _)) = queues.next_to_fetch() {
            queues.finish(node, began);
        }
        assert_eq!(queues.next_to_read(began + 2 * PATIENCE), None);
        assert_eq!(queues.next_to_fetch(), Some((1, Piece { number: 0, owner: 0 })));
    }
}
