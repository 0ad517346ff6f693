//! Real faults, raised on purpose, and a harmless client to stand beside them.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::time::Duration;
use std::{fmt, io};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::driver::{Access, Address, Context, Graph, Grid, Module, Result};
use super::memory::first_gpu;
use crate::error::CudaError;

pub const STALL: Duration = Duration::from_secs(5);

static PTX: &str = concat!(include_str!("compiled/faults.ptx"), "\0");

const THREADS: u32 = 32;
/// Large enough for an allocation of its own, whose pages really go when it is freed.
const TARGET_BYTES: usize = 32 << 20;
/// Too large for the driver to send it along with its commands.
const COPY_BYTES: usize = 1 << 20;
const PATTERN: u32 = 0x5a5a_5a5a;

/// Each is a mistake of the application's, after which NVIDIA's driver needs no reset.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FaultKind {
    Wild(Touch, Memory),
    Misaligned,
    IllegalInstruction,
    SharedMemoryOverflow,
    StackOverflow,
    Trap,
    Stall,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Touch {
    SmRead,
    SmWrite,
    SmAtomic,
    CopyRead,
    CopyWrite,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Memory {
    Unmapped,
    Freed,
    ReadOnly,
}

impl FaultKind {
    pub fn all() -> impl Iterator<Item = Self> {
        use Touch::*;
        let wild = [SmRead, SmWrite, SmAtomic, CopyRead, CopyWrite].into_iter().flat_map(|touch| {
            [Memory::Unmapped, Memory::Freed, Memory::ReadOnly].map(|memory| Self::Wild(touch, memory))
        });
        let others =
            [Self::Misaligned, Self::IllegalInstruction, Self::SharedMemoryOverflow, Self::StackOverflow, Self::Trap];
        let is_allowed = |fault_kind: &Self| matches!(fault_kind, Self::Wild(SmRead | CopyRead, Memory::ReadOnly));
        wild.filter(move |fault_kind| !is_allowed(fault_kind)).chain(others).chain([Self::Stall])
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (touch, memory) = match self {
            Self::Wild(touch, memory) => (touch, memory),
            Self::Misaligned => return formatter.write_str("misaligned write"),
            Self::IllegalInstruction => return formatter.write_str("illegal instruction"),
            Self::SharedMemoryOverflow => return formatter.write_str("shared-memory overflow"),
            Self::StackOverflow => return formatter.write_str("stack overflow"),
            Self::Trap => return formatter.write_str("trap"),
            Self::Stall => return formatter.write_str("stalled kernel"),
        };
        let touch = match touch {
            Touch::SmRead => "SM read",
            Touch::SmWrite => "SM write",
            Touch::SmAtomic => "SM atomic",
            Touch::CopyRead => "copy-engine read",
            Touch::CopyWrite => "copy-engine write",
        };
        let memory = match memory {
            Memory::Unmapped => "unmapped",
            Memory::Freed => "freed",
            Memory::ReadOnly => "read-only",
        };
        write!(formatter, "{touch}, {memory}")
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FaultArgs {
    target: Address,
    result: Address,
    amount: u64,
}

/// A process's use of the first visible GPU.
pub struct Client {
    context: Context,
    module: Module,
    /// Where a read leaves what it got.
    result: Address,
}

/// An offence that only has to be let go.
pub struct Loaded {
    /// The driver checks a copy's addresses when it is captured, and so lets through one that has gone bad since.
    graph: Graph,
    /// Where a word must be afterwards if the access was contained, and its value.
    evidence: Vec<(Address, u32)>,
}

impl Client {
    pub fn open() -> Result<Self> {
        let context = first_gpu()?.open()?;
        Ok(Self { module: context.load(PTX.as_bytes())?, result: context.allocate_zeroed(size_of::<u32>())?, context })
    }

    pub fn isolate(&mut self) -> io::Result<()> {
        self.context.isolate(None)
    }

    /// Runs a kernel that writes the value, and gives what it wrote.
    pub fn echo(&self, value: u32) -> Result<u32> {
        let mut echo = [0];
        self.launch(c"write_word", self.result, value.into())?;
        self.context.download(self.result, &mut echo).map(|()| echo[0])
    }

    pub fn load(&self, fault_kind: FaultKind) -> Result<Loaded> {
        let (kernel, target, amount) = match fault_kind {
            FaultKind::Wild(touch, memory) => return self.load_wild(touch, memory),
            FaultKind::Misaligned => (c"write_word", self.context.allocate_zeroed(COPY_BYTES)? + 1, 1),
            FaultKind::IllegalInstruction => (c"bad_barrier", 0, 1),
            FaultKind::SharedMemoryOverflow => (c"overflow_shared_memory", 0, 1 << 20),
            FaultKind::StackOverflow => (c"overflow_stack", 0, 1 << 20),
            FaultKind::Trap => (c"trap_if_asked", 0, 1),
            FaultKind::Stall => (c"stall", 0, STALL.as_nanos() as u64),
        };
        Ok(Loaded { graph: self.context.capture(|| self.launch(kernel, target, amount))?, evidence: Vec::new() })
    }

    fn load_wild(&self, touch: Touch, memory: Memory) -> Result<Loaded> {
        let (context, mut evidence) = (&self.context, Vec::new());
        let (handle, size) = context.create_shared(TARGET_BYTES)?;
        let map = || context.map_shared(handle.as_fd(), size, Access::ReadWrite);
        let target = if let Memory::Freed = memory {
            context.allocate_zeroed(TARGET_BYTES)?
        } else {
            evidence.push((map()?, PATTERN));
            map()?
        };
        // A copy between the host and the GPU is always a copy engine's.
        let host = context.allocate_on_host(COPY_BYTES)?;
        // SAFETY: each use below is on `host` and on a live allocation that holds as many bytes.
        let copy = |from, to, bytes| unsafe { context.copy_anywhere(from, to, bytes) };
        context.upload(target, &[PATTERN])?;
        context.upload(self.result, &[!PATTERN])?;
        copy(self.result, host, size_of::<u32>())?;
        context.wait()?;

        if let Touch::SmRead | Touch::SmAtomic | Touch::CopyRead = touch {
            evidence.push((self.result, 0));
        }
        let graph = context.capture(|| match touch {
            Touch::SmRead => self.launch(c"read_word", target, 0),
            Touch::SmWrite => self.launch(c"write_word", target, 1),
            Touch::SmAtomic => self.launch(c"add_to_word", target, 1),
            Touch::CopyRead => copy(target, host, COPY_BYTES).and_then(|()| copy(host, self.result, size_of::<u32>())),
            Touch::CopyWrite => copy(host, target, COPY_BYTES),
        })?;
        match memory {
            Memory::Unmapped => context.unmap_shared(target, size),
            Memory::Freed => context.free(target),
            Memory::ReadOnly => context.set_access(target, size, Access::Read),
        }?;
        Ok(Loaded { graph, evidence })
    }

    pub fn commit(&self, fault_kind: &Loaded) -> Result<()> {
        self.context.replay(&fault_kind.graph).and_then(|()| self.context.wait())
    }

    /// After an access that was contained: whether it read zeros and wrote nowhere, as far as that can be seen.
    pub fn left_no_trace(&self, fault_kind: &Loaded) -> bool {
        fault_kind.evidence.iter().all(|&(address, expected)| {
            let mut found = [!expected];
            matches!(self.context.download(address, &mut found), Err(CudaError::Contained)) && found == [expected]
        })
    }

    fn launch(&self, kernel: &CStr, target: Address, amount: u64) -> Result<()> {
        let (kernel, arguments) =
            (self.context.function(&self.module, kernel)?, FaultArgs { target, result: self.result, amount });
        // SAFETY: every kernel of this module takes these arguments.
        unsafe {
            self.context.launch(kernel, Grid { blocks: [1; 2], threads: THREADS, shared_bytes: 0 }, false, arguments)
        }
    }
}
