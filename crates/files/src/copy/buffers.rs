//! Memory for reads.

use std::sync::{Condvar, Mutex, PoisonError};

use bytes::BytesMut;

use super::read::CHUNK;
use crate::walk::lock;
use sstage_sys::prefer_huge_pages;

const HUGE_PAGE: usize = 2 << 20;

/// Buffers aligned for direct reads, in two sizes that each have a bounded total.
pub struct Buffers([Pool; 2]);

struct Pool {
    size: usize,
    stock: Mutex<Stock>,
    returned: Condvar,
}

struct Stock {
    /// A stack, so that the buffer used next is the likeliest to be in the processor's cache.
    /// One takes no memory until it is first used.
    free: Vec<BytesMut>,
    waiting: usize,
}

impl Pool {
    fn new(size: usize, count: usize) -> Self {
        let mut memory = BytesMut::zeroed(size * count + HUGE_PAGE);
        let mut memory = memory.split_off(memory.as_ptr().align_offset(HUGE_PAGE));
        // A direct read pins each page of its buffer.
        prefer_huge_pages(&mut memory);
        let free = (0..count).map(|_| memory.split_to(size)).collect();
        Self { size, stock: Mutex::new(Stock { free, waiting: 0 }), returned: Condvar::new() }
    }

    fn take(&self) -> BytesMut {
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
        Self([Pool::new(128 << 10, 256), Pool::new(CHUNK as usize, 48)])
    }
}

impl Buffers {
    /// Lends `length` bytes, at most a chunk.
    pub fn lend<T>(&self, length: usize, borrower: impl FnOnce(&mut [u8]) -> T) -> T {
        let pool = &self.0[usize::from(length > self.0[0].size)];
        let mut loan = Loan(pool, pool.take());
        borrower(&mut loan.1[..length])
    }
}

struct Loan<'a>(&'a Pool, BytesMut);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut stock = lock(&self.0.stock);
        stock.free.push(std::mem::take(&mut self.1));
        // Notifying costs a system call even when nobody waits, so it is done only when needed.
        if stock.waiting > 0 {
            self.0.returned.notify_one();
        }
    }
}
