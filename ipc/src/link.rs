use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair, sockopt,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::handles::{NAME_BYTES_MAX, is_valid_name};
use crate::{Handles, NamedFd, SharedMemory, UNNAMED};

const HANDLES_MAX: usize = 32;
const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(HANDLES_MAX));
/// A longer message travels in a memfd, as the first handle, with [`IN_MEMORY`] in its place.
const INLINE_BYTES_MAX: usize = 256;
const IN_MEMORY: &[u8] = &[0];
/// Begins a line before the JSON that lists the handles' names. It is left out if they have none.
const NAMES_MARK: u8 = 1;
const NAMES_BYTES_MAX: usize = 1 + HANDLES_MAX * (NAME_BYTES_MAX + 1);

/// One end of a socket between two processes, which carries JSON messages and handles.
///
/// A message arrives whole or not at all, whatever its size. Every version can read one that has no named handles.
pub struct Link(OwnedFd);

impl Link {
    /// A link, and its other end for another process.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((ours.into(), theirs))
    }

    pub fn from_stdin() -> io::Result<Self> {
        io::stdin().as_fd().try_clone_to_owned().map(Self::from)
    }

    /// Never waits: it fails with `WouldBlock` if the peer has left hundreds of messages unread.
    pub fn send(&self, message: &impl Serialize, handles: &[NamedFd<'_>]) -> io::Result<()> {
        let json = serde_json::to_vec(message)?;
        let memory = (json.len() > INLINE_BYTES_MAX).then(|| SharedMemory::sealed("message", &json)).transpose()?;
        let names = handles.iter().map(|&(name, _)| name);
        let bytes = encode(names, if memory.is_some() { IN_MEMORY } else { &json });
        let handles: Vec<_> = memory.iter().map(AsFd::as_fd).chain(handles.iter().map(|&(_, handle)| handle)).collect();
        self.send_encoded(&bytes, &handles)
    }

    /// A short message with its handles' names, for [`Self::send_encoded`].
    pub(crate) fn encode_short(message: &impl Serialize, names: &[&str]) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(message)?;
        assert!(json.len() <= INLINE_BYTES_MAX, "the message is not short");
        Ok(encode(names.iter().copied(), &json))
    }

    /// It allocates nothing.
    pub(crate) fn send_encoded(&self, bytes: &[u8], handles: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(ancillary.push(SendAncillaryMessage::ScmRights(handles)), "too many handles for one message");
        sendmsg(&self.0, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Waits for the next message. `None` means that the peer has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Handles)>> {
        self.receive_with(RecvFlags::empty())
    }

    /// The same, but it fails with `WouldBlock` instead of waiting.
    pub fn try_receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Handles)>> {
        self.receive_with(RecvFlags::DONTWAIT)
    }

    /// Says whether a message, or the peer's end, came in time.
    pub fn wait(&self, timeout: Duration) -> io::Result<bool> {
        crate::is_readable_within(self.as_fd(), timeout)
    }

    pub fn is_broken(&self) -> io::Result<bool> {
        let mut watched = [PollFd::new(&self.0, PollFlags::empty())];
        Ok(retry_on_intr(|| poll(&mut watched, Some(&Default::default())))? > 0)
    }

    fn receive_with<T: DeserializeOwned>(&self, flags: RecvFlags) -> io::Result<Option<(T, Handles)>> {
        let (mut space, mut body) = ([MaybeUninit::uninit(); ANCILLARY_BYTES], [0; NAMES_BYTES_MAX + INLINE_BYTES_MAX]);
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let length = loop {
            match recvmsg(&self.0, &mut [IoSliceMut::new(&mut body)], &mut ancillary, flags | RecvFlags::CMSG_CLOEXEC) {
                // A peer that left messages unread is reported once, ahead of those that it had sent.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => break received?.bytes,
            }
        };
        let mut handles = Handles::default();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                handles.extend_unnamed(received);
            }
        }
        let (names, json) = split_names(&body[..length])?;
        let message = match json {
            [] => return Ok(None),
            IN_MEMORY => handles.take::<SharedMemory>(UNNAMED)?.read_json()?,
            json => serde_json::from_slice(json)?,
        };
        handles.set_names(names.split(','));
        Ok(Some((message, handles)))
    }
}

/// The line of names, and then the body.
fn encode<'a>(names: impl Iterator<Item = &'a str> + Clone, body: &[u8]) -> Vec<u8> {
    let mut line = Vec::new();
    if names.clone().any(|name| name != UNNAMED) {
        for name in names {
            assert!(is_valid_name(name), "{name:?} cannot name a handle");
            line.push(if line.is_empty() { NAMES_MARK } else { b',' });
            line.extend(name.bytes());
        }
        line.push(b'\n');
    }
    assert!(line.len() <= NAMES_BYTES_MAX, "the handles' names are too long for one message");
    line.extend(body);
    line
}

/// Returns the names, separated by commas, and the rest of the message.
fn split_names(message: &[u8]) -> io::Result<(&str, &[u8])> {
    let Some(rest) = message.strip_prefix(&[NAMES_MARK]) else { return Ok((UNNAMED, message)) };
    let end = rest.iter().position(|&byte| byte == b'\n').ok_or(io::ErrorKind::InvalidData)?;
    Ok((str::from_utf8(&rest[..end]).map_err(io::Error::other)?, &rest[end + 1..]))
}

impl From<OwnedFd> for Link {
    fn from(socket: OwnedFd) -> Self {
        // The kernel lowers this to its limit, which by default holds some five hundred messages.
        let _ = sockopt::set_socket_send_buffer_size(&socket, 256 << 10);
        Self(socket)
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Link {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_and_handles_outlive_their_sender_even_if_it_left_some_unread() {
        let (sender, receiver) = Link::pair().unwrap();
        let receiver = Link::from(receiver);
        receiver.send(&"unread", &[]).unwrap();
        let messages = [1, INLINE_BYTES_MAX - 2, INLINE_BYTES_MAX - 1, 1 << 20].map(|length| "x".repeat(length));
        for message in &messages {
            sender.send(message, &[("seven", SharedMemory::from_json("test", &7).unwrap().as_fd())]).unwrap();
        }
        assert!(!receiver.is_broken().unwrap());
        drop(sender);
        assert!(receiver.is_broken().unwrap());
        for message in messages {
            let (received, mut handles) = receiver.receive::<String>().unwrap().unwrap();
            assert_eq!(received, message);
            assert_eq!(handles.take::<SharedMemory>("seven").unwrap().read_json::<u32>().unwrap(), 7);
        }
        assert!(receiver.receive::<String>().unwrap().is_none());
    }

    #[test]
    fn handles_are_taken_by_name_in_any_order_and_a_missing_one_is_named() {
        let (sender, receiver) = Link::pair().unwrap();
        let memories = [0, 1, 2, 3].map(|number| SharedMemory::from_json("test", &number).unwrap());
        let named: Vec<_> =
            ["chunk", "journal", "chunk", "weights"].into_iter().zip(memories.iter().map(AsFd::as_fd)).collect();
        sender.send(&(), &named).unwrap();
        let ((), mut handles) = Link::from(receiver).receive().unwrap().unwrap();
        let mut take = |name| handles.take::<SharedMemory>(name).and_then(|memory| memory.read_json::<u32>());
        assert_eq!(["weights", "chunk", "chunk", "journal"].map(|name| take(name).unwrap()), [3, 0, 2, 1]);
        assert_eq!(take("chunk").unwrap_err().to_string(), r#"a message lacks its handle "chunk""#);
    }

    #[test]
    fn a_message_without_names_is_plain_json_as_in_every_version() {
        let (sender, receiver) = Link::pair().unwrap();
        sender.send(&"Hello", &[(UNNAMED, io::stderr().as_fd())]).unwrap();
        let mut bytes = [0; 64];
        let length = rustix::io::read(&receiver, &mut bytes).unwrap();
        assert_eq!(&bytes[..length], br#""Hello""#);
    }

    #[test]
    fn damaged_names_are_an_error() {
        let (sender, receiver) = Link::pair().unwrap();
        let receiver = Link::from(receiver);
        for damaged in [&b"\x01journal"[..], b"\x01\xff\nnull"] {
            rustix::io::write(&sender, damaged).unwrap();
            assert!(receiver.receive::<()>().is_err());
        }
    }
}
