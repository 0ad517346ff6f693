//! A socket whose every byte is recorded first: input is peeked, recorded, then consumed, and output is recorded, then
//! written. The kernel's own byte counts tell the next gateway how much of the last step was done.
//!
//! With TLS, a checkpoint holds the ciphertext together with the count of the records that it has used. So whatever may
//! have been sent is sent again as it was, and a nonce never seals two records that both leave the process.

use std::io::{self, Read, Write};
use std::mem::{self, MaybeUninit};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::net::{RecvFlags, recv};
use standfast_ipc::{Connection, tcp_positions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::ResumeCursor;
use super::log::{ConnectionCheckpoint, ConnectionLog, KEPT_BYTES, Stage, Tls, damaged};
use super::spill::{SPILL_BYTES, Spill};
use super::tls::{Configs, Session};
use crate::async_fd::{BOTH_WAYS, watch};

const READ_BYTES_MAX: usize = 64 << 10;

pub struct LoggedSocket<C> {
    connection: AsyncFd<Arc<Connection>>,
    checkpoint: ConnectionCheckpoint<C>,
    /// The output of the last checkpoint.
    output: Vec<u8>,
    flushed_bytes: usize,
    /// The position of the next input that an earlier gateway has spilled, and this one has not read.
    unread_spill: Option<usize>,
    /// A handshake keeps the certificate with which it began.
    tls_config: Option<Arc<Configs>>,
}

impl<C: ResumeCursor> LoggedSocket<C> {
    /// Goes on from the last checkpoint. A new connection has an empty log, and speaks TLS if `tls_config` applies to
    /// its first bytes.
    pub fn resume(connection: Arc<Connection>, tls_config: Option<Arc<Configs>>) -> io::Result<Self> {
        let (checkpoint, output) = ConnectionLog(&connection.connection_log).last_checkpoint()?;
        let (read, written) = tcp_positions(connection.socket.as_fd())?;
        let unwritten = if checkpoint.stage == Stage::Closing {
            // While closing, input is discarded unrecorded, and the kernel counts the shutdown as written.
            checkpoint.written.saturating_sub(written)
        } else {
            let unconsumed = checkpoint.read.checked_sub(read).filter(|&bytes| bytes <= READ_BYTES_MAX as u64);
            (&connection.socket).read_exact(&mut vec![0; unconsumed.ok_or_else(damaged)? as usize])?;
            checkpoint.written.checked_sub(written).ok_or_else(damaged)?
        };
        let flushed_bytes = output.len().checked_sub(unwritten as usize).ok_or_else(damaged)?;
        let unread_spill = checkpoint.spill.as_ref().map(|spill| spill.input.start);
        Ok(Self {
            connection: watch(connection, BOTH_WAYS)?,
            checkpoint,
            output,
            flushed_bytes,
            unread_spill,
            tls_config,
        })
    }

    pub fn checkpoint(&self) -> &ConnectionCheckpoint<C> {
        &self.checkpoint
    }

    pub fn log(&self) -> ConnectionLog<'_> {
        ConnectionLog(&self.connection.get_ref().connection_log)
    }

    /// What has been read, and is still needed. If some is spilled, [`Self::read_spill`] gives all from there on.
    pub fn recorded_input(&self) -> io::Result<Vec<u8>> {
        self.log().0.read(self.checkpoint.input.start..self.unread_spill.unwrap_or(self.checkpoint.input.end))
    }

    pub fn has_unread_spill(&self) -> bool {
        self.unread_spill.is_some()
    }

    pub async fn read_spill(&mut self) -> io::Result<Vec<u8>> {
        let (spill, position) = self.checkpoint.spill.clone().zip(self.unread_spill).ok_or_else(damaged)?;
        let end = spill.input.end;
        let mut bytes = spill.read(position).await?;
        self.unread_spill = Some(position + bytes.len()).filter(|&next| next < end);
        if self.unread_spill.is_none() {
            bytes.extend(self.log().0.read(end..self.checkpoint.input.end)?);
        }
        Ok(bytes)
    }

    /// The request's spill so far, if enough of its body has come to extend that.
    pub fn due_spill(&self, path: impl FnOnce() -> PathBuf, head_bytes: usize) -> Option<Spill> {
        let (start, spill) = (self.checkpoint.input.start + head_bytes, self.checkpoint.spill.as_ref());
        let is_due = spill.map_or(start, |spill| spill.input.end) + SPILL_BYTES <= self.checkpoint.input.end;
        is_due.then(|| spill.cloned().unwrap_or_else(|| Spill { path: path(), input: start..start }))
    }

    /// Moves the rest of the input to the `spill`. All of it must belong to one request.
    pub async fn spill(&mut self, spill: Spill) -> io::Result<()> {
        let bytes = self.log().0.read(spill.input.end..self.checkpoint.input.end)?;
        let spilled = self.checkpoint.spill.insert(spill.extend(bytes).await?).input.clone();
        self.commit(Vec::new())?;
        self.log().0.release(spilled)
    }

    /// Call it when the connection has ended.
    pub fn remove_spill(&mut self) {
        self.checkpoint.spill.take().into_iter().for_each(Spill::remove);
    }

    /// Records and returns more input. The end of the input is an error. All output must have been flushed.
    ///
    /// With TLS it may return nothing, and may leave a handshake's output to be flushed.
    pub fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        let mut input = ready!(self.poll_peek(context, &mut [MaybeUninit::uninit(); READ_BYTES_MAX]))?;
        let plaintext = self.record_input(&input)?;
        (&self.connection.get_ref().socket).read_exact(&mut input)?;
        Poll::Ready(Ok(plaintext.unwrap_or(input)))
    }

    pub fn has_input(&self) -> io::Result<bool> {
        let holds_some = self.checkpoint.tls.as_ref().is_some_and(|tls| !tls.held.is_empty());
        Ok(holds_some || rustix::io::ioctl_fionread(&self.connection.get_ref().socket)? > 0)
    }

    pub fn is_in_handshake(&self) -> bool {
        self.checkpoint
            .tls
            .as_ref()
            .is_some_and(|tls| matches!(tls.session, Session::Handshake(_)) && !tls.held.is_empty())
    }

    /// The size of the input that it keeps, including an unfinished handshake or TLS record.
    pub fn input_bytes(&self) -> usize {
        self.checkpoint.input.len() + self.checkpoint.tls.as_ref().map_or(0, |tls| tls.held.len())
    }

    pub fn output_bytes(&self) -> usize {
        self.output.len()
    }

    pub fn has_unsent_output(&self) -> bool {
        self.flushed_bytes < self.output.len()
    }

    /// The id is recorded with the next checkpoint.
    pub fn note_tenant(&mut self, id: u64) {
        self.checkpoint.tenant = Some(id);
    }

    /// A TLS client's closing alert looks like another request until it is read.
    pub fn hides_hang_ups(&self) -> bool {
        self.checkpoint.tls.is_some()
    }

    /// Whether a closing alert or a bad record has been read. [`Stage::Closing`] answers it.
    pub fn has_ended(&self) -> bool {
        self.checkpoint.tls.as_ref().is_some_and(|tls| tls.session.has_ended())
    }

    pub fn is_with_front(&self) -> bool {
        self.checkpoint.tls.as_ref().is_some_and(|tls| tls.session.is_with_front())
    }

    /// Whether its TLS keys are nearly used up, so that the next request must be the last.
    pub fn has_old_keys(&self) -> bool {
        self.checkpoint.tls.as_ref().is_some_and(|tls| tls.session.has_old_keys())
    }

    /// Detects a hang-up, and so is ready only with an error. A client that has sent another request counts as present.
    pub fn poll_hang_up<T>(&self, context: &mut Context<'_>) -> Poll<io::Result<T>> {
        ready!(self.poll_peek(context, &mut [MaybeUninit::uninit()]))?;
        Poll::Pending
    }

    /// Moves to `stage`, with `output` to be flushed. If `input_left` is given, only that much input is still needed.
    /// All earlier output must have been flushed.
    pub fn record(&mut self, stage: Stage<C>, output: Vec<u8>, input_left: Option<usize>) -> io::Result<()> {
        let input = self.checkpoint.input.clone();
        let done_with = input_left.map_or(0, |left| input.end - left);
        self.checkpoint.input = match input_left {
            None => input,
            Some(0) => 0..0,
            Some(_) => done_with..input.end,
        };
        self.checkpoint.stage = stage;
        self.checkpoint.answered += u64::from(matches!(stage, Stage::Reading | Stage::Closing));
        let spill = self.checkpoint.spill.take_if(|_| input_left.is_some());
        let output = match &mut self.checkpoint.tls {
            Some(tls) => tls.session.seal(&output, stage == Stage::Closing)?,
            None => output,
        };
        self.commit(output)?;
        spill.into_iter().for_each(Spill::remove);
        if done_with > KEPT_BYTES { self.log().0.release(0..done_with) } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        while self.has_unsent_output() {
            let write = |connection: &Arc<Connection>| (&connection.socket).write(&self.output[self.flushed_bytes..]);
            self.flushed_bytes += self.connection.async_io(Interest::WRITABLE, write).await?;
        }
        if mem::take(&mut self.output).len() > KEPT_BYTES {
            self.commit(Vec::new())?;
            self.log().release_checkpoint_before(&self.checkpoint)?;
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

    /// Records input, and returns its plaintext if the connection uses TLS.
    fn record_input(&mut self, received: &[u8]) -> io::Result<Option<Vec<u8>>> {
        if self.checkpoint.read == 0 && self.tls_config.as_ref().is_some_and(|config| config.apply_to(received)) {
            self.checkpoint.tls = Some(Tls { session: Session::new(), held: Vec::new() });
        }
        let decipher = |Tls { session, held }: &mut Tls| {
            held.extend_from_slice(received);
            session.receive(held, self.tls_config.as_deref())
        };
        let (plaintext, answer) = self.checkpoint.tls.as_mut().map(decipher).unzip();
        let input = plaintext.as_deref().unwrap_or(received);
        self.log().write_input(self.checkpoint.input.end, input)?;
        self.checkpoint.input.end += input.len();
        self.checkpoint.read += received.len() as u64;
        self.commit(answer.unwrap_or_default()).map(|()| plaintext)
    }

    fn commit(&mut self, output: Vec<u8>) -> io::Result<()> {
        assert!(self.output.is_empty(), "a checkpoint would hide output that is not yet written");
        self.checkpoint.number += 1;
        self.checkpoint.written += output.len() as u64;
        (self.output, self.flushed_bytes) = (output, 0);
        self.log().write_checkpoint(&self.checkpoint, &self.output)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::net::{TcpListener, TcpStream};

    use super::*;

    type LoggedSocket = super::LoggedSocket<()>;

    fn connect() -> (TcpStream, Arc<Connection>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), Arc::new(Connection::accept(&listener).unwrap()))
    }

    #[tokio::test]
    async fn a_successor_consumes_exactly_what_was_recorded() {
        for (consumed, client_has_closed) in (0..=5).flat_map(|consumed| [(consumed, false), (consumed, true)]) {
            let (mut client, connection) = connect();
            client.write_all(b"hello world").unwrap();
            let mut socket = LoggedSocket::resume(Arc::clone(&connection), None).unwrap();
            poll_fn(|context| socket.poll_peek(context, &mut [MaybeUninit::uninit()])).await.unwrap();
            socket.record_input(b"hello").unwrap();
            (&connection.socket).read_exact(&mut vec![0; consumed]).unwrap();
            drop((socket, client_has_closed.then(|| client.shutdown(Shutdown::Write))));

            let mut socket = LoggedSocket::resume(connection, None).unwrap();
            assert_eq!(poll_fn(|context| socket.poll_read(context)).await.unwrap(), b" world");
            assert_eq!(socket.recorded_input().unwrap(), b"hello world");
        }
    }

    #[tokio::test]
    async fn a_successor_writes_exactly_what_is_missing() {
        for (written, stage) in (0..=6).flat_map(|written| [(written, Stage::Reading), (written, Stage::Closing)]) {
            let (client, connection) = connect();
            let mut socket = LoggedSocket::resume(Arc::clone(&connection), None).unwrap();
            socket.record(Stage::Admitted, b"hello".into(), None).unwrap();
            socket.flush().await.unwrap();
            socket.record(stage, b" world".into(), None).unwrap();
            (&connection.socket).write_all(&b" world"[..written]).unwrap();
            drop(socket);

            for _ in 0..2 {
                LoggedSocket::resume(Arc::clone(&connection), None).unwrap().flush().await.unwrap();
            }
            drop(connection);
            assert_eq!(io::read_to_string(client).unwrap(), "hello world");
        }
    }

    #[tokio::test]
    async fn a_log_that_disagrees_with_its_socket_is_not_resumed() {
        let (_client, connection) = connect();
        (&connection.socket).write_all(b"unrecorded").unwrap();
        assert_eq!(LoggedSocket::resume(connection, None).err().unwrap().kind(), io::ErrorKind::InvalidData);
    }
}
