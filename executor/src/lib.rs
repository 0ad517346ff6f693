//! The executor process: it waits as a standby, takes over its model's journal, and turns requests into tokens.
//!
//! It knows nothing of HTTP, keys, text or checkpoints.

mod engine;
mod scheduler;
mod sequence;
#[cfg(test)]
mod simulation;

use std::sync::Arc;
use std::thread;

use anyhow::Result;
use standfast_control::{ExecuteOrder, Model, Report};
use standfast_device::cpu::{Kernels, Parts};
use standfast_device::{Device, Program};
use standfast_ipc::{Bell, Handles, Link, SealedBytes, SharedMemory, monotonic_now};
use standfast_journal::{CoreBoard, Journal};

use self::engine::{Engine, Rules};

/// Returns only with an error. The process ends by a signal, or when its keeper has gone.
pub fn run(link: &Link, order: ExecuteOrder, mut handles: Handles) -> Result<()> {
    let weights = Arc::new(SealedBytes::map(&handles.take()?)?);
    let model: Model<Program> = handles.take::<SharedMemory>()?.read_json()?;
    let kv = handles.take()?;
    // Leases must stay mapped for as long as they are held, which is until the process ends.
    let journal: &'static Journal = Box::leak(Box::new(Journal::open(handles.take()?)?));
    let (request_bell, token_bell): (Bell, Bell) = (handles.take()?, handles.take()?);
    let board = Arc::new(CoreBoard::open(handles.take()?, order.seat)?);
    warm_up(Arc::clone(&weights));

    let rules = Rules { vocabulary: model.program.vocabulary(), end_tokens: model.end_tokens, limits: order.limits };
    let (threads, seat) = (order.threads, Arc::clone(&board));
    let parts =
        Parts { program: model.program, weights, kv, threads, allowance: Box::new(move || seat.share(threads)) };
    let mut device = order.kernels.parse::<Kernels>()?.open(parts)?;

    link.send(&Report::Standby, &[])?;
    journal.leases()[0].hold()?;
    let since = monotonic_now();
    fence_writers(journal, &mut *device)?;
    let mut engine = Engine::take_over(journal, device, rules, || token_bell.ring())?;
    link.send(&Report::Active { since, ready: monotonic_now() }, &[])?;

    loop {
        board.set_busy(true);
        while engine.step()? {}
        board.set_busy(false);
        request_bell.wait()?;
    }
}

/// The first lease speaks only for the old step loop. Its other threads may still be writing KV pages.
fn fence_writers(journal: &'static Journal, device: &mut dyn Device) -> Result<()> {
    let leases = &journal.leases()[1..];
    leases.iter().try_for_each(|lease| lease.outwait())?;
    device.enlist_writers(&|writer| leases[writer].hold().expect("a free lease can be held"));
    Ok(())
}

/// Maps the weights in the background, so that it delays neither a takeover nor the executor that is at work.
fn warm_up(weights: Arc<SealedBytes>) {
    thread::spawn(move || {
        // On Linux this lowers the priority of the calling thread alone.
        let _ = rustix::process::nice(19);
        weights.populate();
    });
}
