//! Archives travel packed, and each node unpacks them while their pieces arrive.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::copy::Copy;
use sstage_base::amount::Amount;
use sstage_base::message::{Problem, Result};
use sstage_files::copy::listed::{self, Assembly};
use sstage_files::copy::remote::Packed;
use sstage_files::copy::{Hooks, Report};
use sstage_files::walk::lock;
use sstage_node::stage::exchange::{Copied, packed_name};
use sstage_state::Dir;

/// The inner error is one that the archives themselves cause.
pub fn unpack(
    copy: &Copy,
    work_dir: &Dir,
    hooks: &dyn Hooks,
    fill: impl FnOnce(&Assembly) -> Result<()>,
) -> Result<Result<Copied>> {
    let (name, options) = (packed_name(copy.source), copy.work.input.options()?);
    let (packed, has_failed) =
        (Packed { limits: copy.context, space: Mutex::default() }, AtomicBool::new(false));
    let unpack = |stock: &listed::Stock| {
        listed::unpack(
            stock,
            &|| has_failed.load(SeqCst),
            copy.place(),
            &options,
            &copy.context.control,
            hooks,
        )
    };
    let mut unpacked = None;
    let assembled = copy.assemble((work_dir.as_fd(), name.as_ref()), &packed, |assembly| {
        let stock = Arc::clone(&assembly.stock);
        std::thread::scope(|threads| {
            let unpacking = threads.spawn(|| unpack(&stock));
            let filled = fill(assembly).inspect_err(|_| has_failed.store(true, SeqCst));
            unpacked = unpacking.join().ok();
            filled
        })
    })?;
    // What was unpacked may mix two versions, and the node's own copy knows what to say of that.
    let unpacked = unpacked
        .filter(|_| !assembled.has_changed)
        .ok_or_else(|| Problem::new("an archive changed while it was read"))?;
    Ok(unpacked.map(|Report { files, bytes, warnings, .. }| Copied {
        amount: Amount { files, bytes },
        packed: *lock(&packed.space),
        warnings,
        ..copy.copied(assembled)
    }))
}
