//! The child that makes memory on a GPU for a model instance that is being served, and fills it from the host or
//! another GPU.
//!
//! It only reads the old memory, and writes one word of the journal. So it can die at any moment.

use std::collections::HashMap;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use standfast_control::{ExecutorModel, MigrateCommand, Report, handle};
use standfast_device::Program;
use standfast_device::cuda::{GpuMemory, PeerCopier, Region};
use standfast_ipc::{Handles, Link, Notifier, SealedBytes, SharedMemory};
use standfast_journal::Journal;
use standfast_journal::MigrationStage::{Closed, ExecutorReady, Filling, PauseRequested};

const GOAL: usize = 0;
const SOURCE: usize = 1;
const POLL_PAUSE: Duration = Duration::from_millis(10);
/// The executor stands still from the moment that it answers.
const ANSWER_POLL_PAUSE: Duration = Duration::from_micros(100);
/// Pauses that end before the tail is copied. Each costs the streams a `hang_timeout`.
const PAUSES_MAX: usize = 3;

pub fn handle_command(link: &Link, command: MigrateCommand, mut handles: Handles) -> Result<()> {
    let mut copier = PeerCopier::open()?;
    let sizes: Vec<_> = command.weight_bytes.into_iter().chain(command.chunks.iter().copied()).collect();
    let lacking = await_room(&copier, GOAL, sizes.iter().sum::<u64>() + command.headroom, command.timeout)?;
    if lacking > 0 {
        return Ok(link.send(&Report::NeedsMemory(lacking), &[])?);
    }
    if command.self_test {
        link.send(&Report::SelfTestStarted, &[])?;
        standfast_models::self_test(
            &handles.take::<SharedMemory>(handle::PROGRAM)?.read_json::<ExecutorModel<Program>>()?.program,
        )?;
        link.send(&Report::Passed, &[])?;
    }
    let made: Vec<_> = sizes.iter().map(|&bytes| copier.create(GOAL, bytes as usize)).collect::<Result<_, _>>()?;
    if let Some(bytes) = command.weight_bytes.map(|bytes| bytes as usize) {
        let to = copier.map(GOAL, &made[0])?;
        if command.kv_transfer.is_some() {
            let from = copier.map(SOURCE, &GpuMemory { handle: handles.take(handle::WEIGHTS)?, bytes })?;
            copier.copy(&from, &to, std::slice::from_ref(&(0..bytes)))?;
        } else {
            copier.upload(SealedBytes::map(&handles.take(handle::WEIGHTS)?)?.bytes(), &to, 0)?;
        }
    }
    super::gpu::report_made(link, &made)?;

    let Some((goal, page_bytes)) = command.kv_transfer else { return Ok(()) };
    let (journal, request_notifier) =
        (Journal::open(handles.take(handle::JOURNAL)?)?, handles.take(handle::REQUEST_NOTIFIER)?);
    let mut chunks = Vec::new();
    for (new, &bytes) in made[sizes.len() - command.chunks.len()..].iter().zip(&command.chunks) {
        ensure!(new.bytes as u64 == bytes, "the two GPUs hand out memory in different units");
        let old = GpuMemory { handle: handles.take(handle::KV_CHUNK)?, bytes: new.bytes };
        chunks.push((copier.map(SOURCE, &old)?, copier.map(GOAL, new)?, new.bytes));
    }
    let mut pool = Pool { copier, chunks, page_bytes: page_bytes as usize, editions: HashMap::new() };
    Ok(link.send(&hand_over(&mut pool, &journal, &request_notifier, goal)?, &[])?)
}

/// Gives the bytes that are still lacking.
fn await_room(copier: &PeerCopier, gpu: usize, needed: u64, timeout: Duration) -> Result<u64> {
    let start = Instant::now();
    loop {
        let lacking = needed.saturating_sub(copier.free_bytes(gpu)? as u64);
        if lacking == 0 || start.elapsed() >= timeout {
            return Ok(lacking);
        }
        thread::sleep(POLL_PAUSE);
    }
}

fn hand_over(pool: &mut Pool, journal: &Journal, request_notifier: &Notifier, goal: u32) -> Result<Report> {
    let stage = || journal.migration_state().stage_of(goal);
    while stage() == Filling {
        pool.copy_news(journal, Vec::new())?;
        thread::sleep(POLL_PAUSE);
    }
    for _ in 0..PAUSES_MAX {
        // For as long as that shortens the tail.
        let mut last = usize::MAX;
        while let copied @ 1.. = pool.copy_news(journal, Vec::new())?
            && copied < last / 2
        {
            last = copied;
        }
        journal.advance_migration(goal, ExecutorReady, PauseRequested);
        request_notifier.notify();
        while stage() == PauseRequested {
            thread::sleep(ANSWER_POLL_PAUSE);
        }
        let start = Instant::now();
        let pages = pool.copy_news(journal, journal.partial_pages())?;
        if journal.commit_migration(goal) {
            return Ok(Report::Moved { pause: start.elapsed(), pages });
        }
        ensure!(stage() != Closed, "the move was called off");
    }
    bail!("the last KV pages cannot be copied within limits.hang_timeout")
}

/// A KV pool on both GPUs.
struct Pool {
    copier: PeerCopier,
    /// The old one, the new one, and their size.
    chunks: Vec<(Region, Region, usize)>,
    page_bytes: usize,
    /// Of the settled pages, as they were when they were copied.
    editions: HashMap<u32, u64>,
}

impl Pool {
    /// Copies `pages`, and the settled ones that have changed. Gives their number.
    fn copy_news(&mut self, journal: &Journal, mut pages: Vec<u32>) -> Result<usize> {
        let changed =
            journal.full_pages().filter(|&(page, edition)| self.editions.insert(page, edition) != Some(edition));
        pages.extend(changed.map(|(page, _)| page));
        pages.sort_unstable();
        let mut start = 0;
        for (old, new, bytes) in &self.chunks {
            self.copier.copy(old, new, &runs(&pages, self.page_bytes, start..start + bytes))?;
            start += bytes;
        }
        Ok(pages.len())
    }
}

/// The bytes of sorted pages that lie in a chunk, counted from its start. Neighbours become one range.
fn runs(pages: &[u32], page_bytes: usize, chunk: Range<usize>) -> Vec<Range<usize>> {
    let offset = |page: u32| (page as usize * page_bytes).clamp(chunk.start, chunk.end) - chunk.start;
    let runs = pages.chunk_by(|page, next| *next <= page + 1).map(|run| offset(run[0])..offset(run[run.len() - 1] + 1));
    runs.filter(|run| !run.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_may_lie_across_two_chunks() {
        let pages = [0, 2, 3, 3, 6];
        assert_eq!(runs(&pages, 30, 0..100), [0..30, 60..100]);
        assert_eq!(runs(&pages, 30, 100..200), [0..20, 80..100]);
        assert!(runs(&pages, 30, 300..400).is_empty());
    }
}
