//! A socket whose every byte is recorded first: input is peeked, recorded, then consumed, and output is recorded,
//! then written. The kernel's own counts tell a successor how far its predecessor came with the second half.
//!
//! With TLS, a bookmark holds the ciphertext together with the count of the records that it has used. So whatever may
//! have been sent is sent again as it was, and a nonce never seals two records that both leave the process.

use std::io::{self, Read, Write};
use std::mem::{self, MaybeUninit};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::net::{RecvFlags, recv};
use standfast_ipc::{Connection, tcp_positions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::tls::{Configs, Session};
use super::transcript::{Bookmark, KEPT_BYTES, Stage, Tls, Transcript, damaged};
use crate::readiness::{BOTH_WAYS, watch};

const READ_BYTES_MAX: usize = 64 << 10;

pub struct Wire {
    connection: AsyncFd<Arc<Connection>>,
    bookmark: Bookmark,
    /// The last bookmark's.
    output: Vec<u8>,
    flushed_bytes: usize,
    /// A handshake keeps the certificate with which it began.
    tls_config: Option<Arc<Configs>>,
}

impl Wire {
    /// A new connection is one whose transcript is empty. It speaks TLS if `tls_config` applies to its first bytes.
    pub fn resume(connection: Arc<Connection>, tls_config: Option<Arc<Configs>>) -> io::Result<Self> {
        let (bookmark, output) = Transcript(&connection.transcript).last_bookmark()?;
        let (read, written) = tcp_positions(connection.socket.as_fd())?;
        let unwritten = if bookmark.stage == Stage::Closing {
            // Then input is discarded unrecorded, and the shutdown counts as written.
            bookmark.written.saturating_sub(written)
        } else {
            let unconsumed = bookmark.read.checked_sub(read).filter(|&bytes| bytes <= READ_BYTES_MAX as u64);
            (&connection.socket).read_exact(&mut vec![0; unconsumed.ok_or_else(damaged)? as usize])?;
            bookmark.written.checked_sub(written).ok_or_else(damaged)?
        };
        let flushed_bytes = output.len().checked_sub(unwritten as usize).ok_or_else(damaged)?;
        Ok(Self { connection: watch(connection, BOTH_WAYS)?, bookmark, output, flushed_bytes, tls_config })
    }

    pub fn bookmark(&self) -> &Bookmark {
        &self.bookmark
    }

    pub fn transcript(&self) -> Transcript<'_> {
        Transcript(&self.connection.get_ref().transcript)
    }

    /// What has been read, and is still needed.
    pub fn recorded_input(&self) -> io::Result<Vec<u8>> {
        self.transcript().0.read(self.bookmark.input.clone())
    }

    /// The end of the input is an error. All output must have been flushed.
    ///
    /// With TLS it may give nothing, and may leave a handshake's output to be flushed.
    pub fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        let mut input = ready!(self.poll_peek(context, &mut [MaybeUninit::uninit(); READ_BYTES_MAX]))?;
        let plaintext = self.record_input(&input)?;
        (&self.connection.get_ref().socket).read_exact(&mut input)?;
        Poll::Ready(Ok(plaintext.unwrap_or(input)))
    }

    pub fn has_input(&self) -> io::Result<bool> {
        let holds_some = self.bookmark.tls.as_ref().is_some_and(|tls| !tls.held.is_empty());
        Ok(holds_some || rustix::io::ioctl_fionread(&self.connection.get_ref().socket)? > 0)
    }

    pub fn is_in_handshake(&self) -> bool {
        self.bookmark
            .tls
            .as_ref()
            .is_some_and(|tls| matches!(tls.session, Session::Handshake(_)) && !tls.held.is_empty())
    }

    /// What it keeps of the input, with an unfinished handshake or TLS record.
    pub fn input_bytes(&self) -> usize {
        self.bookmark.input.len() + self.bookmark.tls.as_ref().map_or(0, |tls| tls.held.len())
    }

    pub fn output_bytes(&self) -> usize {
        self.output.len()
    }

    /// It is recorded with the next bookmark.
    pub fn note_tenant(&mut self, id: u64) {
        self.bookmark.tenant = Some(id);
    }

    /// A TLS client's goodbye looks like a further request until it is read.
    pub fn hides_hang_ups(&self) -> bool {
        self.bookmark.tls.is_some()
    }

    /// Whether such a goodbye, or a bad record, has been read. [`Stage::Closing`] answers it.
    pub fn has_ended(&self) -> bool {
        self.bookmark.tls.as_ref().is_some_and(|tls| tls.session.has_ended())
    }

    pub fn is_with_front(&self) -> bool {
        self.bookmark.tls.as_ref().is_some_and(|tls| tls.session.is_with_front())
    }

    /// Whether the next request must be the last.
    pub fn is_worn(&self) -> bool {
        self.bookmark.tls.as_ref().is_some_and(|tls| tls.session.is_worn())
    }

    /// Ready only with an error. A client that has sent a further request counts as present.
    pub fn poll_hang_up<T>(&self, context: &mut Context<'_>) -> Poll<io::Result<T>> {
        ready!(self.poll_peek(context, &mut [MaybeUninit::uninit()]))?;
        Poll::Pending
    }

    /// Moves to `stage`, with `output` to be flushed. If `input_left` is given, only that much input is still needed.
    /// All earlier output must have been flushed.
    pub fn record(&mut self, stage: Stage, output: Vec<u8>, input_left: Option<usize>) -> io::Result<()> {
        let input = self.bookmark.input.clone();
        let done_with = input_left.map_or(0, |left| input.end - left);
        self.bookmark.input = match input_left {
            None => input,
            Some(0) => 0..0,
            Some(_) => done_with..input.end,
        };
        self.bookmark.stage = stage;
        let output = match &mut self.bookmark.tls {
            Some(tls) => tls.session.seal(&output, stage == Stage::Closing)?,
            None => output,
        };
        self.commit(output)?;
        if done_with > KEPT_BYTES { self.transcript().0.release(0..done_with) } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        while self.flushed_bytes < self.output.len() {
            let write = |connection: &Arc<Connection>| (&connection.socket).write(&self.output[self.flushed_bytes..]);
            self.flushed_bytes += self.connection.async_io(Interest::WRITABLE, write).await?;
        }
        if mem::take(&mut self.output).len() > KEPT_BYTES {
            self.commit(Vec::new())?;
            self.transcript().release_bookmark_before(&self.bookmark)?;
        }
        Ok(())
    }

    /// Ends the output, and discards input until the client closes. Closing with unread bytes would reset the
    /// connection, and a client that is still sending would lose the answer.
    pub async fn linger(&self) -> io::Result<()> {
        self.connection.get_ref().socket.shutdown(Shutdown::Write)?;
        let discard = |connection: &Arc<Connection>| (&connection.socket).read(&mut [0; READ_BYTES_MAX]);
        while self.connection.async_io(Interest::READABLE, discard).await? > 0 {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn poll_peek(&self, context: &mut Context<'_>, space: &mut [MaybeUninit<u8>]) -> Poll<io::Result<Vec<u8>>> {
        loop {
            let mut readable = ready!(self.connection.poll_read_ready(context))?;
            let peek = |connection: &AsyncFd<Arc<Connection>>| {
                let ((bytes, _), _) = recv(&connection.get_ref().socket, &mut *space, RecvFlags::PEEK)?;
                if bytes.is_empty() { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes.to_vec()) }
            };
            if let Ok(outcome) = readable.try_io(peek) {
                return Poll::Ready(outcome);
            }
        }
    }

    /// Gives the plaintext, unless that is `received` itself.
    fn record_input(&mut self, received: &[u8]) -> io::Result<Option<Vec<u8>>> {
        if self.bookmark.read == 0 && self.tls_config.as_ref().is_some_and(|config| config.apply_to(received)) {
            self.bookmark.tls = Some(Tls { session: Session::new(), held: Vec::new() });
        }
        let decipher = |Tls { session, held }: &mut Tls| {
            held.extend_from_slice(received);
            session.receive(held, self.tls_config.as_deref())
        };
        let (plaintext, answer) = self.bookmark.tls.as_mut().map(decipher).unzip();
        let input = plaintext.as_deref().unwrap_or(received);
        self.transcript().write_input(self.bookmark.input.end, input)?;
        self.bookmark.input.end += input.len();
        self.bookmark.read += received.len() as u64;
        self.commit(answer.unwrap_or_default()).map(|()| plaintext)
    }

    fn commit(&mut self, output: Vec<u8>) -> io::Result<()> {
        assert!(self.output.is_empty(), "a bookmark would hide output that is not yet written");
        self.bookmark.number += 1;
        self.bookmark.written += output.len() as u64;
        (self.output, self.flushed_bytes) = (output, 0);
        self.transcript().write_bookmark(&self.bookmark, &self.output)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    fn connect() -> (TcpStream, Arc<Connection>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), Arc::new(Connection::accept(&listener).unwrap()))
    }

    #[tokio::test]
    async fn a_successor_consumes_exactly_what_was_recorded() {
        for (consumed, client_has_closed) in (0..=5).flat_map(|consumed| [(consumed, false), (consumed, true)]) {
            let (mut client, connection) = connect();
            client.write_all(b"hello world").unwrap();
            let mut wire = Wire::resume(Arc::clone(&connection), None).unwrap();
            poll_fn(|context| wire.poll_peek(context, &mut [MaybeUninit::uninit()])).await.unwrap();
            wire.record_input(b"hello").unwrap();
            (&connection.socket).read_exact(&mut vec![0; consumed]).unwrap();
            drop((wire, client_has_closed.then(|| client.shutdown(Shutdown::Write))));

            let mut wire = Wire::resume(connection, None).unwrap();
            assert_eq!(poll_fn(|context| wire.poll_read(context)).await.unwrap(), b" world");
            assert_eq!(wire.recorded_input().unwrap(), b"hello world");
        }
    }

    #[tokio::test]
    async fn a_successor_writes_exactly_what_is_missing() {
        for (written, stage) in (0..=6).flat_map(|written| [(written, Stage::Asking), (written, Stage::Closing)]) {
            let (client, connection) = connect();
            let mut wire = Wire::resume(Arc::clone(&connection), None).unwrap();
            wire.record(Stage::Admitted, b"hello".into(), None).unwrap();
            wire.flush().await.unwrap();
            wire.record(stage, b" world".into(), None).unwrap();
            (&connection.socket).write_all(&b" world"[..written]).unwrap();
            drop(wire);

            for _ in 0..2 {
                Wire::resume(Arc::clone(&connection), None).unwrap().flush().await.unwrap();
            }
            drop(connection);
            assert_eq!(io::read_to_string(client).unwrap(), "hello world");
        }
    }

    #[tokio::test]
    async fn a_transcript_that_disagrees_with_its_socket_is_not_resumed() {
        let (_client, connection) = connect();
        (&connection.socket).write_all(b"unrecorded").unwrap();
        assert_eq!(Wire::resume(connection, None).err().unwrap().kind(), io::ErrorKind::InvalidData);
    }
}
