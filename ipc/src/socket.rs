//! What the kernel knows of a socket, where `rustix` does not ask it.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};

const BYTES_ACKED_OFFSET: usize = offset_of!(libc::tcp_info, tcpi_bytes_acked);
const BYTES_RECEIVED_OFFSET: usize = offset_of!(libc::tcp_info, tcpi_bytes_received);
/// Older kernels have no more than this.
const TCP_INFO_BYTES: usize = BYTES_RECEIVED_OFFSET + size_of::<u64>();
/// CLOSE_WAIT, LAST_ACK and CLOSING.
const STATES_AFTER_PEERS_FIN: [u8; 3] = [8, 9, 11];

/// How many bytes have been read from an accepted TCP socket, and written to it, by all who have ever held it.
///
/// Nobody may be reading or writing meanwhile. Shutting it down counts as one byte written.
pub fn tcp_positions(socket: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    let counts = || {
        let info = option::<TCP_INFO_BYTES>(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
        let count = |offset: usize| u64::from_ne_bytes(*info[offset..].first_chunk().expect("it is inside"));
        let fin = u64::from(STATES_AFTER_PEERS_FIN.contains(&info[0]));
        io::Result::Ok((count(BYTES_RECEIVED_OFFSET).saturating_sub(fin), count(BYTES_ACKED_OFFSET)))
    };
    loop {
        let (received, acknowledged) = counts()?;
        let (unread, unacknowledged) = (rustix::io::ioctl_fionread(socket)?, unacknowledged(socket)?);
        // Packets may arrive between the calls.
        if counts()? == (received, acknowledged) {
            return Ok((received.saturating_sub(unread), acknowledged + unacknowledged));
        }
    }
}

/// The process that listened for a Unix socket. `None` if it is in another pid namespace.
pub fn listener_pid(socket: BorrowedFd<'_>) -> io::Result<Option<u32>> {
    let pid = option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    Ok(Some(u32::from_ne_bytes(pid)).filter(|&pid| pid != 0))
}

/// The first `N` bytes of a socket option.
fn option<const N: usize>(socket: BorrowedFd<'_>, level: i32, name: i32) -> io::Result<[u8; N]> {
    let (mut value, mut length) = ([0; N], N as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `value`, and keeps neither pointer.
    match unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &raw mut length) } {
        0 if length as usize == N => Ok(value),
        0 => Err(io::ErrorKind::Unsupported.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket this request is SIOCOUTQ, which writes one `int` and keeps no pointer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } {
        0 => Ok(bytes as u64),
        _ => Err(io::Error::last_os_error()),
    }
}
