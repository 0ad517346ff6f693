//! Accepts a connection and passes it on, such that no one process's death can come between the two.
//!
//! Both are done by a *helper*: a child process that shares the caller's memory and descriptor table, and lives for
//! those few system calls. If the caller dies, the helper still passes the socket on. If the helper dies, the caller
//! has the socket. io_uring could do without the helper, but containers forbid it.
//!
//! The kernel's out-of-memory killer ends all processes that share memory, and so takes both.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{fs, io, ptr};

use rustix::io::Errno;

const STACK_BYTES: usize = 64 << 10;
const ADDRESS_BYTES: usize = size_of::<libc::sockaddr_storage>();
/// The outcome until `accept` has returned.
const UNKNOWN: i32 = i32::MIN;

struct Acceptance<'a> {
    listener: &'a TcpListener,
    pass_on: &'a mut dyn FnMut(BorrowedFd<'_>),
    /// The client's address. The kernel writes it before it puts the socket in the descriptor table.
    peer: [u8; ADDRESS_BYTES],
    /// The socket, or an error number with a minus sign.
    outcome: AtomicI32,
}

/// Accepts a connection, and calls `pass_on` with its socket, which does not block.
///
/// `pass_on` must not panic, wait, allocate or take a lock, since the lock's holder may have been killed. It is cut
/// short if the helper is killed. Where no process can be started, the calling thread does the helper's work.
pub(crate) fn accept_then(listener: &TcpListener, pass_on: &mut dyn FnMut(BorrowedFd<'_>)) -> io::Result<OwnedFd> {
    let mut acceptance = Acceptance { listener, pass_on, peer: [0; ADDRESS_BYTES], outcome: AtomicI32::new(UNKNOWN) };
    if !acceptance.run_in_helper() {
        acceptance.run();
    }
    let socket = match acceptance.outcome.load(Acquire) {
        UNKNOWN => find_socket(&acceptance.peer).ok_or(io::ErrorKind::ConnectionAborted)?,
        error @ ..0 => return Err(io::Error::from_raw_os_error(-error)),
        socket => socket,
    };
    // SAFETY: `accept4` has put this descriptor in our table, and nothing has owned or closed it since.
    Ok(unsafe { OwnedFd::from_raw_fd(socket) })
}

impl Acceptance<'_> {
    /// Returns once the helper has ended, or false if it cannot be started.
    fn run_in_helper(&mut self) -> bool {
        extern "C" fn helper(acceptance: *mut c_void) -> c_int {
            // A kill of the caller's process group must not take both.
            let _ = rustix::process::setpgid(None, None);
            // SAFETY: it is the `&mut self` below, whose thread sleeps until this process ends.
            unsafe { &mut *acceptance.cast::<Acceptance<'_>>() }.run();
            0
        }
        let mut stack = [const { MaybeUninit::<u128>::uninit() }; STACK_BYTES / size_of::<u128>()];
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // With no signal among them, its end sends none, and only a wait with `__WCLONE` can reap it.
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
        // SAFETY: this is how `posix_spawn` starts a process. `CLONE_VFORK` suspends this thread until the helper ends,
        // so the helper alone uses `stack`, `self` and the thread's local storage. They stay mapped if this process
        // dies. The stack is aligned, and many times what the helper's few calls need. Signals are blocked, so that no
        // handler runs in the helper. Each signal set is written before it is read.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let pid = libc::clone(helper, stack.as_mut_ptr_range().end.cast(), flags, ptr::from_mut(self).cast());
            if pid > 0 {
                libc::waitpid(pid, ptr::null_mut(), libc::__WCLONE);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            pid > 0
        }
    }

    fn run(&mut self) {
        let (mut length, flags) = (ADDRESS_BYTES as libc::socklen_t, libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK);
        // SAFETY: the kernel writes at most `length` bytes to `peer`, and keeps neither pointer.
        let socket =
            unsafe { libc::accept4(self.listener.as_raw_fd(), self.peer.as_mut_ptr().cast(), &raw mut length, flags) };
        if socket < 0 {
            let error = Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
            return self.outcome.store(-error.raw_os_error(), Release);
        }
        self.outcome.store(socket, Release);
        // SAFETY: it stays open until `accept_then` takes it over, which is after this call.
        (self.pass_on)(unsafe { BorrowedFd::borrow_raw(socket) });
    }
}

/// The socket that a helper has accepted, if it was killed before it could say which that is.
fn find_socket(peer: &[u8; ADDRESS_BYTES]) -> Option<RawFd> {
    let is_connected_to_peer = |&descriptor: &RawFd| {
        let (mut address, mut length) = ([0; ADDRESS_BYTES], ADDRESS_BYTES as libc::socklen_t);
        // SAFETY: the kernel writes at most `length` bytes to `address`, and the call changes no descriptor.
        unsafe { libc::getpeername(descriptor, address.as_mut_ptr().cast(), &raw mut length) == 0 && address == *peer }
    };
    let names = fs::read_dir("/proc/self/fd").ok()?.flatten().map(|entry| entry.file_name());
    let mut sockets = names.filter_map(|name| name.to_str()?.parse().ok()).filter(is_connected_to_peer);
    // A client may use one port for two of our addresses. Then it is not known which socket has no owner.
    sockets.next().filter(|_| sockets.next().is_none())
}
