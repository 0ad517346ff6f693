use std::cmp::Reverse;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::{SocketFlags, accept_with, sockopt};
use rustix::process::{Resource, getrlimit};

use crate::{Handles, SharedMemory};

/// Only the bytes in use take memory.
pub const TRANSCRIPT_BYTES: usize = 64 << 30;
const DESCRIPTORS_USUAL: u64 = 16 << 10;

/// A client's socket, with the memory in which its conversation is recorded. Whoever holds both can go on with it.
pub struct Connection {
    /// The same in every process, and never used again.
    pub id: u64,
    pub socket: TcpStream,
    pub transcript: SharedMemory,
}

impl Connection {
    pub fn accept(listener: &TcpListener) -> io::Result<Self> {
        // First, so that a lack of descriptors leaves the client waiting rather than dropped.
        let transcript = SharedMemory::create("transcript", TRANSCRIPT_BYTES)?;
        let socket = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        Ok(Self { id: sockopt::socket_cookie(&socket)?, socket: socket.into(), transcript })
    }

    pub fn handles(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.transcript.as_fd()]
    }

    /// Whether it has been shut down or reset, so that nothing can be read or written any more.
    pub fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut watched, Some(&Default::default())).is_ok() && watched[0].revents().contains(PollFlags::HUP)
    }

    /// The least goes to a new gateway first: streams, however many idle connections there are.
    pub fn precedence(&self) -> Reverse<Option<SystemTime>> {
        Reverse(self.transcript.modified().ok().filter(|_| self.transcript.allocated().is_ok_and(|bytes| bytes > 0)))
    }

    pub fn from_handles(id: u64, mut handles: Handles) -> io::Result<Self> {
        Ok(Self { id, socket: handles.take()?, transcript: handles.take()? })
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

/// Grows the table of descriptors for the default number of connections. Call it while the process has one thread:
/// later, each doubling waits for all of the machine's cores, which can take a tenth of a second.
pub fn make_room_for_connections() {
    let highest = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(DESCRIPTORS_USUAL) - 1;
    let _ = fcntl_dupfd_cloexec(io::stderr(), highest as RawFd);
}
