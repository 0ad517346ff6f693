use anyhow::Result;
use serde::Serialize;
use standfast_control::Role;

use crate::{Server, process, wait_for};

/// What a server on the CPU holds.
#[derive(Clone, Copy, Serialize)]
pub struct Footprint {
    pub kv_pages: u64,
    /// Of all its processes.
    pub descriptors: usize,
    /// The KV chunks that have ever been used.
    pub kv_bytes: u64,
    /// Its processes' own memory, and all shared memory besides weights and KV pages.
    pub other_bytes: u64,
}

impl Footprint {
    /// Call it once the clients have left. It waits for the standbys, and for the last connections to be closed.
    pub fn at_rest(server: &Server) -> Result<Self> {
        [Role::Gateway, Role::Executor].into_iter().try_for_each(|role| server.with_standby(role).map(drop))?;
        let (pids, kv_pages) =
            ([server.pids()?, vec![server.command_pid()]].concat(), server.metric("standfast_kv_pages_used")? as u64);
        let (mut last, mut repeats) = (0, 0);
        let descriptors = wait_for("the descriptors to settle", || {
            let count = pids.iter().flat_map(|&pid| process::descriptor_count(pid)).sum::<usize>();
            repeats = if std::mem::replace(&mut last, count) == count { repeats + 1 } else { 0 };
            (repeats == 100).then_some(count)
        })?;
        let shared = process::shared_memory(server.keeper_pid())?;
        let bytes =
            |kind: &str| shared.iter().filter(|(name, _)| name.contains(kind)).map(|(_, bytes)| bytes).sum::<u64>();
        let own: u64 = pids.iter().map(|&pid| process::memory_bytes(pid, "Pss_Anon")).sum::<Result<_>>()?;
        let kv_bytes = bytes("standfast-kv");
        Ok(Self {
            kv_pages,
            descriptors,
            kv_bytes,
            other_bytes: own + bytes("") - kv_bytes - bytes("standfast-weights"),
        })
    }
}
