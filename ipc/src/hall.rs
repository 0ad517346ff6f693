use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, acceptfrom_with, bind, connect, listen};

use crate::{Link, monotonic_now, thread_id};

const CALLERS_WAITING_MAX: i32 = 128;
const LABEL_SUFFIX: &str = ".label";

/// A folder of sockets, in which a process can be found by those that come after its parent.
pub struct Hall(File);

/// One process's socket in a [`Hall`].
///
/// It opens only to a caller whose own socket has a path. A process in the sandbox cannot give one a path, whereas on
/// most kernels one that may connect to MPS cannot be kept from connecting here.
pub struct Door(OwnedFd);

impl Hall {
    pub fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    /// Replaces whatever has that name.
    pub fn listen(&self, name: &str) -> io::Result<Door> {
        let socket = self.socket_at(name)?;
        listen(&socket, CALLERS_WAITING_MAX)?;
        Ok(Door(socket))
    }

    /// `None` if its process has ended. One that is stopped can be reached, but does not answer.
    pub fn connect(&self, name: &str) -> io::Result<Option<Link>> {
        let own_name = format!("caller-{}-{}", thread_id(), monotonic_now().as_nanos());
        let (socket, address) = (self.socket_at(&own_name)?, SocketAddrUnix::new(self.path(name))?);
        // The socket keeps its address.
        self.unlink(&own_name);
        match retry_on_intr(|| connect(&socket, &address)) {
            Err(Errno::NOENT | Errno::CONNREFUSED) => Ok(None),
            connected => Ok(connected.map(|()| Some(socket.into()))?),
        }
    }

    /// Says whose a door is, or will be, where a process in the sandbox cannot change it.
    pub fn label(&self, name: &str, text: &str) -> io::Result<()> {
        self.unlink(&label_name(name));
        // A link appears with its text, or not at all.
        symlink(text, self.path(&label_name(name)))
    }

    pub fn label_of(&self, name: &str) -> Option<String> {
        fs::read_link(self.path(&label_name(name))).ok()?.into_os_string().into_string().ok()
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let names = fs::read_dir(self.path(""))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
        names.filter(|name| !name.as_ref().is_ok_and(|name: &String| name.ends_with(LABEL_SUFFIX))).collect()
    }

    /// A socket that stays behind only refuses connections.
    pub fn remove(&self, name: &str) {
        self.unlink(name);
        self.unlink(&label_name(name));
    }

    fn socket_at(&self, name: &str) -> io::Result<OwnedFd> {
        self.unlink(name);
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        bind(&socket, &SocketAddrUnix::new(self.path(name))?)?;
        Ok(socket)
    }

    fn unlink(&self, name: &str) {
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
        let start = monotonic_now();
        while crate::is_readable_within(self.0.as_fd(), timeout.saturating_sub(monotonic_now() - start))? {
            let (caller, address) = retry_on_intr(|| acceptfrom_with(&self.0, SocketFlags::CLOEXEC))?;
            let address = address.and_then(|address| SocketAddrUnix::try_from(address).ok());
            if address.is_some_and(|address| address.path_bytes().is_some()) {
                return Ok(Some(caller.into()));
            }
        }
        Ok(None)
    }
}

fn label_name(door: &str) -> String {
    format!("{door}{LABEL_SUFFIX}")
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
