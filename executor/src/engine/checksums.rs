//! Keeps a step from being committed if a fault has damaged the KV pages that it read.
//!
//! Every step records the checksums of its keys and values as it computed them. A page is *trusted* once it has matched
//! them, or was written, while nothing else could write it: after the work of all earlier executors has ended, and since
//! the last request for a check. Until then it is checked behind every step that reads it, so the prefix cache's idle
//! pages cost nothing until they are used. A slot of recurrent state has one checksum, which is kept as that of its first
//! page's first position.

use std::ops::Range;

use standfast_device::{DeviceError, InFlightWork, NO_PAGE, PAGE_TOKENS, PagePart, Span};
use standfast_journal::{JournalDims, Writer};

use crate::scheduler::ScheduledSequence;

pub struct PageChecker {
    groups: usize,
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
    pub fn new(dims: JournalDims, writer: &Writer<'_>) -> Self {
        Self { groups: dims.paging.groups(), trusted: vec![false; dims.pages], hazards: Hazards::now(writer) }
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
        let reads_trusted = |span: &Span<'_>| {
            self.trusts(&span.pages[..span.start.div_ceil(PAGE_TOKENS) * self.groups]) && self.trusts(span.state.from)
        };
        let is_ordinary =
            self.hazards.is_sole_writer && self.hazards == Hazards::now(writer) && spans.iter().all(reads_trusted);
        let mut sums = device.written_checksums();
        for (pages, positions) in
            spans.iter().zip(work).flat_map(|(span, work)| written(span, work.tokens, self.groups))
        {
            let sums = sums.split_off(..positions.len() * self.groups).expect("each row has a checksum in each group");
            for (group, &page) in pages.iter().enumerate() {
                let sum = sums[group..].iter().step_by(self.groups).copied().fold(0, u64::wrapping_add);
                writer.extend_checksum(page, positions.clone(), sum);
                self.trusted[page as usize] = is_ordinary;
            }
        }
        for save in spans.iter().flat_map(|span| &span.state.saves) {
            writer.extend_checksum(save.to[0], 0..1, *sums.split_off_first().expect("each save has a checksum"));
            save.to.iter().for_each(|&page| self.trusted[page as usize] = is_ordinary);
        }
        if is_ordinary { Ok(true) } else { self.verify(device, writer, spans) }
    }

    fn trusts(&self, pages: &[u32]) -> bool {
        pages.iter().all(|&page| page == NO_PAGE || self.trusted[page as usize])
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
            let (parts, states) = (self.untrusted(spans), self.untrusted_states(spans));
            let recorded = parts.iter().map(|part| writer.checksum(part.page, part.positions.end));
            let recorded_states = states.iter().map(|slot| writer.checksum(slot[0], 1));
            if !recorded.eq(device.checksums(&parts)?)
                || !states.is_empty() && !recorded_states.eq(device.state_checksums(&states)?)
            {
                return Ok(false);
            }
            let checked = parts.iter().map(|part| &part.page).chain(states.into_iter().flatten());
            checked.for_each(|&page| self.trusted[page as usize] = hazards.is_sole_writer);
            if writer.kv_checks_requested() == hazards.checks_requested {
                return Ok(true);
            }
        }
    }

    /// All that the spans have in such pages. A shared page is there once.
    fn untrusted(&self, spans: &[Span<'_>]) -> Vec<PagePart> {
        let runs = spans.iter().flat_map(|span| runs(span.pages, 0..span.start + span.tokens.len(), self.groups));
        let read = runs.flat_map(|(pages, positions)| {
            pages.iter().map(move |&page| PagePart { page, positions: positions.clone() })
        });
        let mut parts: Vec<_> = read.filter(|part| !self.trusts(&[part.page])).collect();
        parts.sort_unstable_by_key(|part| part.page);
        parts.dedup();
        parts
    }

    fn untrusted_states<'a>(&self, spans: &[Span<'a>]) -> Vec<&'a [u32]> {
        let slots =
            spans.iter().flat_map(|Span { state, .. }| state.saves.iter().map(|save| save.to).chain([state.from]));
        slots.filter(|slot| !self.trusts(slot)).collect()
    }
}

impl Hazards {
    fn now(writer: &Writer<'_>) -> Self {
        Self { checks_requested: writer.kv_checks_requested(), is_sole_writer: writer.predecessors_have_ended() }
    }
}

/// One run's page in each group, and some of the positions in those.
type RunPart<'a> = (&'a [u32], Range<usize>);

/// The tokens after the `certain` ones are drafts. A commit may end after any of those, so each is a part by itself.
fn written<'a>(span: &Span<'a>, certain: usize, groups: usize) -> impl Iterator<Item = RunPart<'a>> + 'a {
    let (pages, drafts) = (span.pages, span.start + certain..span.start + span.tokens.len());
    runs(pages, span.start..drafts.start, groups).chain(drafts.flat_map(move |at| runs(pages, at..at + 1, groups)))
}

/// Cuts a sequence's positions at the edges of its pages.
fn runs(pages: &[u32], Range { start, end }: Range<usize>, groups: usize) -> impl Iterator<Item = RunPart<'_>> {
    (start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)).map(move |run| {
        let first = run * PAGE_TOKENS;
        (&pages[run * groups..][..groups], start.saturating_sub(first)..PAGE_TOKENS.min(end - first))
    })
}
