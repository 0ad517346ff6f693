//! The state of one MPS server, with its daemon and its manager.

use standfast_control::Fault;

use super::snapshot::Client;

/// A set of executors that a GPU fault takes down together: the clients of one MPS server.
pub struct FaultDomain {
    pub state: State,
    /// The present server, once it has confirmed a client.
    pub server: Option<u32>,
    /// The present server has failed under a request. That can happen before any client is confirmed.
    pub has_failed_at_work: bool,
    /// Daemons in a row that ended without having had a client.
    pub failed_starts: u32,
    /// Those whose kernels may still be running.
    pub dead_clients: Vec<Client>,
    /// An earlier server's daemon still runs, and only a new MPS manager will end it.
    pub has_leftover: bool,
}

pub enum State {
    /// Outside MPS, for good. Its executors take turns on the GPU, and fault alone.
    WithoutMps,
    Down,
    Starting,
    Up,
    Stopping {
        /// `None` if the server is just no longer needed.
        fault: Option<Fault>,
        cause: Cause,
    },
}

/// Why a domain's server is stopped.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// A client was killed in the middle of a step. A GPU fault may follow, and no request is to blame for it.
    Kill,
    /// Any other fault on the GPU.
    GpuFault,
    Other,
}

impl FaultDomain {
    pub fn new(uses_mps: bool, has_leftover: bool) -> Self {
        let state = if uses_mps { State::Down } else { State::WithoutMps };
        Self {
            state,
            server: None,
            has_failed_at_work: false,
            failed_starts: 0,
            dead_clients: Vec::new(),
            has_leftover,
        }
    }

    pub fn is_without_mps(&self) -> bool {
        matches!(self.state, State::WithoutMps)
    }

    pub fn has_manager(&self) -> bool {
        !matches!(self.state, State::WithoutMps | State::Down)
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Starting | State::Up)
    }

    pub fn takes_clients(&self) -> bool {
        matches!(self.state, State::WithoutMps | State::Up)
    }
}
