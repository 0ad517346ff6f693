use std::{mem, ptr};

/// Makes these signals wait, for the calling thread and for whatever program it executes, or lets them through again.
pub fn hold_signals(signals: &[i32], are_held: bool) {
    // SAFETY: the set is initialized before it is read, and no call keeps a pointer to it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        signals.iter().for_each(|&signal| _ = libc::sigaddset(&raw mut set, signal));
        libc::pthread_sigmask(
            if are_held { libc::SIG_BLOCK } else { libc::SIG_UNBLOCK },
            &raw const set,
            ptr::null_mut(),
        );
    }
}
