//! Keeps a step from being committed if a fault has damaged the KV pages that it read.
//!
//! Every step records the checksums of its keys and values as it computed them. A page is *trusted* once it has matched
//! them, or was written, while nothing else could write it: after the work of all earlier executors has ended, and since
//! the last request for a check. Until then it is checked behind every step that reads it, so the prefix cache's idle
//! pages cost nothing until they are used.

use std::ops::Range;

use standfast_device::{DeviceError, InFlightWork, PAGE_TOKENS, PagePart, Span};
use standfast_journal::Writer;

use crate::scheduler::ScheduledSequence;

pub struct PageChecker {
    trusted: Vec<bool>,
    /// As of `trusted`, and so from before the launch of the next step.
    hazards: Hazards,
}

/// What the journal says of others that may have written the pages.
#[derive(Clone, Copy, PartialEq)]
struct Hazards {
    checks_requested: u64,
    is_sole_writer: bool,
}

impl PageChecker {
    pub fn new(pages: usize, writer: &Writer<'_>) -> Self {
        Self { trusted: vec![false; pages], hazards: Hazards::now(writer) }
    }

    /// Call it once the step of these `spans` has been waited for. Says whether the positions that it read, which
    /// include its own, were intact.
    pub fn check_step(
        &mut self,
        device: &mut dyn InFlightWork,
        writer: &mut Writer<'_>,
        spans: &[Span<'_>],
        work: &[ScheduledSequence],
    ) -> Result<bool, DeviceError> {
        let is_ordinary = self.hazards.is_sole_writer
            && self.hazards == Hazards::now(writer)
            && spans.iter().all(|span| self.trusts(&span.pages[..span.start.div_ceil(PAGE_TOKENS)]));
        let mut sums = device.written_checksums();
        for part in spans.iter().zip(work).flat_map(|(span, work)| written(span, work.tokens)) {
            let sums = sums.split_off(..part.positions.len()).expect("each row has a checksum");
            writer.extend_checksum(part.page, part.positions, sums.iter().copied().fold(0, u64::wrapping_add));
            self.trusted[part.page as usize] = is_ordinary;
        }
        if is_ordinary { Ok(true) } else { self.verify(device, writer, spans) }
    }

    fn trusts(&self, pages: &[u32]) -> bool {
        pages.iter().all(|&page| self.trusted[page as usize])
    }

    /// Compares the spans' untrusted pages with their checksums, and again if a check is requested meanwhile.
    fn verify(
        &mut self,
        device: &mut dyn InFlightWork,
        writer: &Writer<'_>,
        spans: &[Span<'_>],
    ) -> Result<bool, DeviceError> {
        loop {
            let hazards = Hazards::now(writer);
            if std::mem::replace(&mut self.hazards, hazards).checks_requested != hazards.checks_requested {
                self.trusted.fill(false);
            }
            let parts = self.untrusted(spans);
            let recorded = parts.iter().map(|part| writer.checksum(part.page, part.positions.end));
            if !recorded.eq(device.checksums(&parts)?) {
                return Ok(false);
            }
            parts.iter().for_each(|part| self.trusted[part.page as usize] = hazards.is_sole_writer);
            if writer.kv_checks_requested() == hazards.checks_requested {
                return Ok(true);
            }
        }
    }

    /// All that the spans have in such pages. A shared page is there once.
    fn untrusted(&self, spans: &[Span<'_>]) -> Vec<PagePart> {
        let read = spans.iter().flat_map(|span| parts(span.pages, 0..span.start + span.tokens.len()));
        let mut parts: Vec<_> = read.filter(|part| !self.trusted[part.page as usize]).collect();
        parts.sort_unstable_by_key(|part| part.page);
        parts.dedup();
        parts
    }
}

impl Hazards {
    fn now(writer: &Writer<'_>) -> Self {
        Self { checks_requested: writer.kv_checks_requested(), is_sole_writer: writer.predecessors_have_ended() }
    }
}

/// The tokens after the `certain` ones are drafts. A commit may end after any of those, so each is a part by itself.
fn written<'a>(span: &Span<'a>, certain: usize) -> impl Iterator<Item = PagePart> + 'a {
    let (pages, drafts) = (span.pages, span.start + certain..span.start + span.tokens.len());
    parts(pages, span.start..drafts.start).chain(drafts.flat_map(move |position| parts(pages, position..position + 1)))
}

/// Cuts a sequence's positions at the edges of its pages.
fn parts(pages: &[u32], Range { start, end }: Range<usize>) -> impl Iterator<Item = PagePart> + '_ {
    (start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)).map(move |index| {
        let first = index * PAGE_TOKENS;
        PagePart { page: pages[index], positions: start.saturating_sub(first)..PAGE_TOKENS.min(end - first) }
    })
}
