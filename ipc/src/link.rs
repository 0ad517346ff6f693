use std::collections::VecDeque;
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

use crate::SharedMemory;

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(32));
/// A longer message travels in a memfd, as the first handle, with [`IN_MEMORY`] in its place.
const INLINE_BYTES_MAX: usize = 256;
const IN_MEMORY: &[u8] = &[0];

/// One end of a socket between two processes, which carries JSON messages and handles.
///
/// A message arrives whole or not at all, whatever its size. This framing is the same in every version.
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
    pub fn send(&self, message: &impl Serialize, handles: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_json(&serde_json::to_vec(message)?, handles)
    }

    pub(crate) fn send_json(&self, json: &[u8], handles: &[BorrowedFd<'_>]) -> io::Result<()> {
        let memory = (json.len() > INLINE_BYTES_MAX).then(|| SharedMemory::sealed("message", json)).transpose()?;
        let handles: Vec<_> = memory.iter().map(AsFd::as_fd).chain(handles.iter().copied()).collect();
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(ancillary.push(SendAncillaryMessage::ScmRights(&handles)), "too many handles for one message");
        let body = IoSlice::new(if memory.is_some() { IN_MEMORY } else { json });
        sendmsg(&self.0, &[body], &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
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
        let (mut space, mut body) = ([MaybeUninit::uninit(); ANCILLARY_BYTES], [0; INLINE_BYTES_MAX]);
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
                handles.0.extend(received);
            }
        }
        Ok(match &body[..length] {
            [] => None,
            IN_MEMORY => Some((handles.take::<SharedMemory>()?.read_json()?, handles)),
            json => Some((serde_json::from_slice(json)?, handles)),
        })
    }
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

/// The handles that came with a message, in the order in which they were sent.
#[derive(Default)]
pub struct Handles(VecDeque<OwnedFd>);

impl Handles {
    pub fn take<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        self.0.pop_front().map(T::from).ok_or_else(|| io::Error::other("a message lacks one of its handles"))
    }

    pub fn borrow(&self) -> Vec<BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd).collect()
    }

    pub fn duplicate(handles: &[BorrowedFd<'_>]) -> io::Result<Self> {
        handles.iter().map(BorrowedFd::try_clone_to_owned).collect::<io::Result<_>>().map(Self)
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
            sender.send(message, &[SharedMemory::from_json("test", &7).unwrap().as_fd()]).unwrap();
        }
        assert!(!receiver.is_broken().unwrap());
        drop(sender);
        assert!(receiver.is_broken().unwrap());
        for message in messages {
            let (received, mut handles) = receiver.receive::<String>().unwrap().unwrap();
            assert_eq!(received, message);
            assert_eq!(handles.take::<SharedMemory>().unwrap().read_json::<u32>().unwrap(), 7);
        }
        assert!(receiver.receive::<String>().unwrap().is_none());
    }
}
