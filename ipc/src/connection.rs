use std::cmp::Reverse;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use crate::accept::accept_then;
use crate::{Handles, Link, NamedFd, SharedMemory};

/// Only the bytes in use take memory.
pub const CONNECTION_LOG_BYTES: usize = 64 << 30;
const DESCRIPTORS_USUAL: u64 = 16 << 10;
const SOCKET: &str = "socket";
const LOG: &str = "log";

/// A client's socket, with the memory in which its conversation is recorded. Whoever holds both can go on with it.
pub struct Connection {
    /// The same in every process, and never used again.
    pub id: u64,
    pub socket: TcpStream,
    pub connection_log: SharedMemory,
}

impl Connection {
    pub fn accept(listener: &TcpListener) -> io::Result<Self> {
        Self::accept_and_send(listener, [], None, |_| ()).map(|(connection, [])| connection)
    }

    /// Sends it over each link, with the `message` for its id, and over `fallback` if the first link does not take it.
    /// That happens even if this process dies meanwhile. Also returns which links are known to have taken it.
    ///
    /// All that can fail is done beforehand, so that a lack of descriptors leaves the client waiting.
    pub fn accept_and_send<M: Serialize, const LINKS: usize>(
        listener: &TcpListener,
        links: [Option<&Link>; LINKS],
        fallback: Option<&Link>,
        message: impl FnOnce(u64) -> M,
    ) -> io::Result<(Self, [bool; LINKS])> {
        let connection_log = SharedMemory::create("connection-log", CONNECTION_LOG_BYTES)?;
        // The kernel never gives two sockets the same cookie, so any new one will do.
        let id = sockopt::socket_cookie(UnixDatagram::unbound()?)?;
        let (message, mut sent) = (Link::encode_short(&message(id), &[SOCKET, LOG])?, [false; LINKS]);
        let socket = accept_then(listener, &mut |socket| {
            let send = |link: Option<&Link>| {
                link.is_some_and(|link| link.send_encoded(&message, &[socket, connection_log.as_fd()]).is_ok())
            };
            sent = links.map(send);
            if sent.first() == Some(&false) {
                send(fallback);
            }
        })?;
        Ok((Self { id, socket: socket.into(), connection_log }, sent))
    }

    pub fn handles(&self) -> [NamedFd<'_>; 2] {
        [(SOCKET, self.socket.as_fd()), (LOG, self.connection_log.as_fd())]
    }

    /// Whether it has been shut down or reset, so that nothing can be read or written any more.
    pub fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(&self.socket, PollFlags::empty())];
        poll(&mut watched, Some(&Default::default())).is_ok() && watched[0].revents().contains(PollFlags::HUP)
    }

    /// The least goes to a new gateway first: streams, however many idle connections there are.
    pub fn precedence(&self) -> Reverse<Option<SystemTime>> {
        Reverse(
            self.connection_log
                .modified()
                .ok()
                .filter(|_| self.connection_log.allocated().is_ok_and(|bytes| bytes > 0)),
        )
    }

    pub fn from_handles(id: u64, mut handles: Handles) -> io::Result<Self> {
        Ok(Self { id, socket: handles.take(SOCKET)?, connection_log: handles.take(LOG)? })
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_connection_goes_over_every_link_and_to_the_fallback_only_if_the_first_fails() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let pair = |()| Link::pair().map(|(ours, theirs)| (ours, Link::from(theirs))).unwrap();
        let [(sound, sound_end), (broken, _), (fallback, fallback_end)] = [(); 3].map(pair);
        rustix::net::shutdown(&broken, rustix::net::Shutdown::Both).unwrap();
        let cases = [
            ([&sound, &broken], [true, false], &[&sound_end][..]),
            ([&broken, &sound], [false, true], &[&sound_end, &fallback_end][..]),
        ];
        let ids = cases.map(|(links, expected, ends)| {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (Connection { id, .. }, sent) =
                Connection::accept_and_send(&listener, links.map(Some), Some(&fallback), |id| id).unwrap();
            assert_eq!(sent, expected);
            for end in ends {
                let (received, handles) = end.try_receive::<u64>().unwrap().unwrap();
                Connection::from_handles(received, handles).unwrap().socket.write_all(b"!").unwrap();
                assert_eq!((received, client.read(&mut [0]).unwrap()), (id, 1));
            }
            assert!(!fallback_end.wait(Default::default()).unwrap());
            id
        });
        assert_ne!(ids[0], ids[1]);
    }

    #[test]
    fn with_no_client_there_is_the_listeners_own_error() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        assert_eq!(Connection::accept(&listener).err().unwrap().kind(), io::ErrorKind::WouldBlock);
    }
}
