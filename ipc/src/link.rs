use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::SharedMemory;

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(16));

/// One end of a socket between two processes, which carries messages and handles.
///
/// A message travels as JSON in a memfd, so it arrives whole or not at all, whatever its size.
pub struct Link(OwnedFd);

impl Link {
    /// A link, and its other end to become a child's standard input.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        Ok((Self(ours), theirs))
    }

    pub fn from_stdin() -> io::Result<Self> {
        io::stdin().as_fd().try_clone_to_owned().map(Self)
    }

    /// Never waits: a peer that has left hundreds of messages unread is an error.
    pub fn send(&self, message: &impl Serialize, handles: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = SharedMemory::from_json("message", message)?;
        let handles = [&[body.as_fd()], handles].concat();
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        assert!(ancillary.push(SendAncillaryMessage::ScmRights(&handles)), "too many handles for one message");
        sendmsg(&self.0, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Waits for the next message. `None` means that the peer has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Handles)>> {
        let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let read = || recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, RecvFlags::CMSG_CLOEXEC);
        match retry_on_intr(read) {
            Ok(received) if received.bytes > 0 => {}
            Ok(_) | Err(Errno::CONNRESET) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
        let mut handles = Handles(VecDeque::new());
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                handles.0.extend(received);
            }
        }
        Ok(Some((handles.take::<SharedMemory>()?.read_json()?, handles)))
    }
}

/// The handles that came with a message, in the order in which they were sent.
pub struct Handles(VecDeque<OwnedFd>);

impl Handles {
    pub fn take<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        self.0.pop_front().map(T::from).ok_or_else(|| io::Error::other("a message lacks one of its handles"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_message_and_its_handles_outlive_their_sender() {
        let (sender, receiver) = Link::pair().unwrap();
        let receiver = Link(receiver);
        let message = "x".repeat(1 << 20);
        sender.send(&message, &[SharedMemory::from_json("test", &7).unwrap().as_fd()]).unwrap();
        drop(sender);
        let (received, mut handles) = receiver.receive::<String>().unwrap().unwrap();
        assert_eq!(received, message);
        assert_eq!(handles.take::<SharedMemory>().unwrap().read_json::<u32>().unwrap(), 7);
        assert!(receiver.receive::<String>().unwrap().is_none());
    }
}
