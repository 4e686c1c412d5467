//! Memory for reads.

use std::sync::{Condvar, Mutex, PoisonError};

use super::BLOCK;
use super::read::CHUNK;
use crate::walk::lock;

/// Buffers aligned for direct reads, in two sizes that each have a bounded total.
pub struct Buffers([Shelf; 2]);

struct Shelf {
    size: usize,
    stock: Mutex<Stock>,
    returned: Condvar,
}

struct Stock {
    /// A stack, so that the buffer used next is the likeliest to be in the processor's cache.
    /// Each is empty until it is first used.
    free: Vec<Vec<u8>>,
    waiting: usize,
}

impl Shelf {
    fn take(&self) -> Vec<u8> {
        let mut stock = lock(&self.stock);
        stock.waiting += 1;
        let stocked = self.returned.wait_while(stock, |stock| stock.free.is_empty());
        let mut stock = stocked.unwrap_or_else(PoisonError::into_inner);
        stock.waiting -= 1;
        stock.free.pop().unwrap_or_default()
    }
}

impl Default for Buffers {
    fn default() -> Self {
        Self([(128 << 10, 256), (CHUNK as usize, 48)].map(|(size, count)| Shelf {
            size,
            stock: Mutex::new(Stock { free: vec![Vec::new(); count], waiting: 0 }),
            returned: Condvar::new(),
        }))
    }
}

impl Buffers {
    /// Lends `length` bytes, at most a chunk.
    pub fn lend<T>(&self, length: usize, borrower: impl FnOnce(&mut [u8]) -> T) -> T {
        let shelf = &self.0[usize::from(length > self.0[0].size)];
        let mut loan = Loan(shelf, shelf.take());
        if loan.1.is_empty() {
            loan.1 = vec![0; shelf.size + BLOCK as usize];
        }
        let start = loan.1.as_ptr().addr().wrapping_neg() % BLOCK as usize;
        borrower(&mut loan.1[start..start + length])
    }
}

struct Loan<'a>(&'a Shelf, Vec<u8>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut stock = lock(&self.0.stock);
        stock.free.push(std::mem::take(&mut self.1));
        // Notifying is a system call, even with nobody to wake.
        if stock.waiting > 0 {
            self.0.returned.notify_one();
        }
    }
}
