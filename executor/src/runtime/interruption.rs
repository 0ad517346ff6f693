//! Abandons a step of low-priority work as soon as another request arrives, so that the request need not wait for it.
//!
//! A step can be repeated, so nothing is lost but its time. The step's thread looks for an arrival wherever it asks for
//! its share of the device: before each operation on the CPU, when no other thread is at work, and before the launch
//! on a GPU. It unwinds from there, so a device needs no way to stop of its own.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use standfast_journal::{Journal, RequestNumber};

thread_local! {
    /// During a step that may be abandoned: the newest request of normal priority that its plan knew.
    static KNOWN: Cell<Option<RequestNumber>> = const { Cell::new(None) };
}

struct Abandoned;

/// Returns `None` if the `step` was abandoned for a request after the `known` one. Without that, it never is.
pub fn attempt<T>(known: Option<RequestNumber>, step: impl FnOnce() -> T) -> Option<T> {
    if known.is_none() {
        return Some(step());
    }
    KNOWN.set(known);
    let outcome = catch_unwind(AssertUnwindSafe(step));
    KNOWN.set(None);
    match outcome {
        Ok(outcome) => Some(outcome),
        Err(cause) if cause.is::<Abandoned>() => None,
        Err(cause) => resume_unwind(cause),
    }
}

/// Call it only where the device has no work under way.
pub fn check(journal: &Journal) {
    if KNOWN.get().is_some_and(|known| known != journal.last_normal_request()) {
        resume_unwind(Box::new(Abandoned));
    }
}
