use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, connect, listen};

use crate::Link;

const CALLERS_WAITING_MAX: i32 = 128;

/// A folder of sockets, in which a process can be found by those that come after its parent.
pub struct Hall(File);

/// One process's socket in a [`Hall`].
pub struct Door(OwnedFd);

impl Hall {
    pub fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    /// Replaces whatever has that name.
    pub fn listen(&self, name: &str) -> io::Result<Door> {
        self.remove(name);
        let socket = socket()?;
        bind(&socket, &SocketAddrUnix::new(self.path(name))?)?;
        listen(&socket, CALLERS_WAITING_MAX)?;
        Ok(Door(socket))
    }

    /// `None` if its process has ended. One that is stopped can be reached, but does not answer.
    pub fn connect(&self, name: &str) -> io::Result<Option<Link>> {
        let (socket, address) = (socket()?, SocketAddrUnix::new(self.path(name))?);
        match retry_on_intr(|| connect(&socket, &address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => Ok(None),
            connected => Ok(connected.map(|()| Some(socket.into()))?),
        }
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(self.path(""))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// A socket that stays behind only refuses connections.
    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    /// Through the handle, because a socket's path may have only 107 bytes.
    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

impl Door {
    /// `None` if nobody came in time.
    pub fn accept(&self, timeout: Duration) -> io::Result<Option<Link>> {
        if !crate::is_readable_within(self.0.as_fd(), timeout)? {
            return Ok(None);
        }
        Ok(Some(retry_on_intr(|| accept_with(&self.0, SocketFlags::CLOEXEC))?.into()))
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

impl From<OwnedFd> for Hall {
    fn from(folder: OwnedFd) -> Self {
        Self(folder.into())
    }
}

impl AsFd for Hall {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
