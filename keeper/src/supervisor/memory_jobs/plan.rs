//! Decides how an attempt at a job begins, and how much memory it asks for.

use std::time::Duration;

use standfast_control::DeviceName;

use super::queue::JobKind;
use crate::instances::kv_resizing::GrowReason;
use crate::instances::sizing;

/// Memory is free only once every process has let go of it.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// What is known of a job's instance.
#[derive(Clone, Default)]
pub struct InstanceFacts {
    pub device: DeviceName,
    /// The sizes of its KV chunks. `None` while it is parked.
    pub chunks: Option<Vec<u64>>,
    /// It has given up chunks that it still has mapped.
    pub is_shrinking: bool,
    pub has_executors: bool,
    pub first_chunk_bytes: u64,
    pub executors_bytes: u64,
    /// All of its GPU's memory.
    pub gpu_bytes: u64,
    /// What the instances that are to follow it in a move will need there.
    pub followers_bytes: u64,
}

#[derive(Debug, PartialEq)]
pub enum Plan {
    Nothing,
    /// An earlier attempt has made the move.
    Settle,
    /// A parked instance moves without any memory.
    Reassign(DeviceName),
    /// Its executors from before it was parked have yet to exit.
    AwaitOwnExecutors,
    Allocate(Allocation),
}

/// The weights come on top, unless the job only grows a pool.
#[derive(Debug, PartialEq)]
pub struct Allocation {
    pub device: DeviceName,
    pub chunks: Vec<u64>,
    /// What must stay free besides.
    pub headroom: u64,
    /// How long to wait for memory that is being given back.
    pub timeout: Duration,
}

pub fn plan(kind: JobKind, is_retry: bool, instance: InstanceFacts) -> Plan {
    let InstanceFacts { device, executors_bytes, .. } = instance;
    let timeout = if is_retry { RELEASE_TIMEOUT } else { Duration::ZERO };
    let allocate = |device, chunks, headroom| Plan::Allocate(Allocation { device, chunks, headroom, timeout });
    match (kind, instance.chunks) {
        (JobKind::Wake, Some(_)) | (JobKind::Grow(_), None) => Plan::Nothing,
        (JobKind::Wake, None) if instance.has_executors => Plan::AwaitOwnExecutors,
        (JobKind::Wake, None) => allocate(device, vec![instance.first_chunk_bytes], executors_bytes),
        (JobKind::Move(to), _) if to == device && is_retry => Plan::Settle,
        (JobKind::Move(to), _) if to == device => Plan::Nothing,
        (JobKind::Move(to), None) => Plan::Reassign(to),
        (JobKind::Move(to), Some(chunks)) => allocate(to, chunks, executors_bytes + instance.followers_bytes),
        (JobKind::Grow(_), Some(_)) if instance.is_shrinking => Plan::Nothing,
        // A dead executor's successor may start before that one's memory is free.
        (JobKind::Grow(GrowReason::Requests(bytes)), Some(_)) => allocate(device, vec![bytes], executors_bytes / 2),
        (JobKind::Grow(GrowReason::PrefixCache(bytes)), Some(_)) => {
            allocate(device, vec![bytes], sizing::gpu_spare_bytes(instance.gpu_bytes).max(executors_bytes))
        }
    }
}
