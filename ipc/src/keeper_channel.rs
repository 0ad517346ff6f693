//! A child's link to its keeper, which outlives that keeper.
//!
//! The child stores the handles that it is told to keep, without knowing what they are. When its keeper has gone, it
//! waits at an adoption socket in the socket directory for the next one, and hands them back. These messages are the
//! same in every version, so that any keeper can at least send any child away.

use std::collections::BTreeMap;
use std::io;
use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Handles, Link, SocketDir, SocketListener, UNNAMED, monotonic_now};

/// Groups of handles, each under a key.
pub type StoredFds = BTreeMap<String, Handles>;

/// The names of the handles in the keeper's messages.
pub const SOCKET_DIR_HANDLE: &str = "socket_dir";
pub const STDERR_HANDLE: &str = "stderr";
pub const SOCKET_HANDLE: &str = "socket";

/// From a keeper to a supervised child. The serialized names never change, since an upgrade must be able to drain the
/// children of any release.
#[derive(Serialize, Deserialize)]
pub enum KeeperMessage<T> {
    /// To a new child. Handles: [`SOCKET_DIR_HANDLE`], and the child's own.
    Begin { grace: Duration },
    /// To an orphan. Handles: the new keeper's [`STDERR_HANDLE`].
    Adopt,
    /// Handles: any.
    Keep(String),
    #[serde(rename = "Order")]
    Command(T),
    /// From a keeper that cannot adopt it: finish the work in hand, and exit.
    Dismiss,
    /// Its adoption socket has been deleted. Handles: a [`SOCKET_HANDLE`] to listen at instead.
    #[serde(rename = "NewDoor")]
    NewSocket,
}

/// From a child to each keeper that calls at its adoption socket.
#[derive(Serialize, Deserialize)]
pub enum AdoptionReply {
    /// Handles: those kept under this key, without their names, so that any version can read the message.
    #[serde(rename = "Keepsake")]
    StoredFds(String),
    /// The last message. The time is on the monotonic clock.
    Done {
        declared: Vec<Value>,
        alone_since: Duration,
        /// For each key.
        #[serde(default)]
        handle_names: BTreeMap<String, Vec<String>>,
    },
}

pub enum ChannelEvent<T> {
    Command(T, Handles),
    KeeperGone,
    Dismissed,
    /// No keeper has come within the grace period.
    Abandoned,
}

pub struct KeeperChannel {
    grace: Duration,
    state: Mutex<State>,
}

struct State {
    adoption_socket: Arc<SocketListener>,
    /// Or else, since when there has been none.
    keeper: Result<Arc<Link>, Duration>,
    stored_fds: StoredFds,
    declared: Vec<Value>,
}

impl KeeperChannel {
    /// Also returns the child's own handles.
    pub fn begin(link: Link) -> io::Result<(Self, Handles)> {
        let Some((KeeperMessage::<()>::Begin { grace }, mut handles)) = link.receive()? else {
            return Err(io::Error::other("the keeper sent no first message"));
        };
        let adoption_socket = handles.take::<SocketDir>(SOCKET_DIR_HANDLE)?.listen(&process::id().to_string())?;
        // Otherwise the next keeper may have looked for adoption sockets already, and would never know of this process.
        if link.is_broken()? {
            return Err(io::Error::other("the keeper has gone"));
        }
        let state = State {
            adoption_socket: Arc::new(adoption_socket),
            keeper: Ok(Arc::new(link)),
            stored_fds: StoredFds::new(),
            declared: Vec::new(),
        };
        Ok((Self { grace, state: Mutex::new(state) }, handles))
    }

    /// One thread must be calling this at all times.
    pub fn next_event<T: DeserializeOwned>(&self) -> io::Result<ChannelEvent<T>> {
        loop {
            let keeper = self.state().keeper.clone();
            let keeper = match keeper {
                Ok(keeper) => keeper,
                Err(since) if self.await_keeper(since)? => continue,
                Err(_) => return Ok(ChannelEvent::Abandoned),
            };
            match keeper.receive()? {
                Some((KeeperMessage::Command(command), handles)) => return Ok(ChannelEvent::Command(command, handles)),
                Some((KeeperMessage::Dismiss, _)) => return Ok(ChannelEvent::Dismissed),
                Some((KeeperMessage::Keep(name), handles)) => _ = self.state().stored_fds.insert(name, handles),
                Some((KeeperMessage::Adopt, mut handles)) => {
                    rustix::stdio::dup2_stderr(handles.take::<std::fs::File>(STDERR_HANDLE)?)?
                }
                Some((KeeperMessage::NewSocket, mut handles)) => {
                    self.state().adoption_socket = Arc::new(SocketListener::open(handles.take(SOCKET_HANDLE)?)?)
                }
                Some((KeeperMessage::Begin { .. }, _)) => return Err(io::Error::other("the keeper began twice")),
                None => {
                    self.state().keeper = Err(monotonic_now());
                    return Ok(ChannelEvent::KeeperGone);
                }
            }
        }
    }

    /// From this keeper or a later one. `None` means that the process should end.
    pub fn next_command<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Handles)>> {
        loop {
            match self.next_event()? {
                ChannelEvent::Command(command, handles) => return Ok(Some((command, handles))),
                ChannelEvent::KeeperGone => {}
                ChannelEvent::Dismissed | ChannelEvent::Abandoned => return Ok(None),
            }
        }
    }

    /// Tells the present keeper. Says whether there was one.
    pub fn report(&self, message: &impl Serialize) -> bool {
        self.state().tell(message)
    }

    /// Tells the present keeper, and every later one.
    pub fn declare(&self, message: &impl Serialize) {
        let mut state = self.state();
        state.declared.push(serde_json::to_value(message).expect("a message is plain data"));
        state.tell(message);
    }

    /// Zero while there is a keeper.
    pub fn alone_for(&self) -> Duration {
        self.state().keeper.as_ref().err().map_or(Duration::ZERO, |&since| monotonic_now().saturating_sub(since))
    }

    /// Duplicates, for the keeper's own code in this process.
    pub fn stored_fds(&self, name: &str) -> Option<Handles> {
        Handles::duplicate(&self.state().stored_fds.get(name)?.borrow()).ok()
    }

    /// Says whether a caller came within the grace period. It may have left again.
    fn await_keeper(&self, alone_since: Duration) -> io::Result<bool> {
        let adoption_socket = Arc::clone(&self.state().adoption_socket);
        let Some(keeper) = adoption_socket.accept((alone_since + self.grace).saturating_sub(monotonic_now()))? else {
            return Ok(false);
        };
        let mut state = self.state();
        let hand_back = |(key, handles): (&String, &Handles)| {
            let unnamed: Vec<_> = handles.borrow().into_iter().map(|(_, handle)| (UNNAMED, handle)).collect();
            keeper.send(&AdoptionReply::StoredFds(key.clone()), &unnamed)
        };
        let names = |handles: &Handles| handles.borrow().into_iter().map(|(name, _)| name.into()).collect();
        let handle_names = state.stored_fds.iter().map(|(key, handles)| (key.clone(), names(handles))).collect();
        let done = AdoptionReply::Done { declared: state.declared.clone(), alone_since, handle_names };
        if state.stored_fds.iter().try_for_each(hand_back).and_then(|()| keeper.send(&done, &[])).is_ok() {
            state.keeper = Ok(Arc::new(keeper));
        }
        Ok(true)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn tell(&self, message: &impl Serialize) -> bool {
        self.keeper.as_ref().is_ok_and(|keeper| keeper.send(message, &[]).is_ok())
    }
}
