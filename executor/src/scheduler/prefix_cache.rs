//! What a sequence takes from the prefix cache, and what it leaves there.
//!
//! To begin after some run, a sequence needs the full groups' pages up to there, the windows' last pages, and a
//! *snapshot*: the recurrent state at that very position.

use standfast_device::{NO_PAGE, PAGE_TOKENS};
use standfast_journal::{PrefixHash, STATE_SLOTS_MAX};

use super::{Plan, ScheduledSequence, Scheduler};
use crate::sequence::Sequence;
use crate::states::StateTable;

/// Pages that have entered the prefix cache, and that the journal does not show there yet.
pub type Published = Vec<(u32, PrefixHash)>;

/// What the cache has of a waiting sequence.
#[derive(Default)]
pub struct Hit {
    pub runs: usize,
    /// The page table for those.
    pub pages: Vec<u32>,
    snapshot: Vec<u32>,
    /// As far as it could have come with a snapshot in the right place.
    branch: usize,
}

impl Scheduler {
    /// The longest beginning that it could reuse. Its last token is always computed, for the logits.
    pub(super) fn find_hit(&mut self, index: usize) -> Hit {
        let (sequence, pool) = (&mut self.sequences[index], &self.pool);
        let (paging, runs_max) = (sequence.paging, if sequence.is_scoring() { 0 } else { sequence.last_run() });
        let prefixes = sequence.prefixes(runs_max);
        let (mut pages, mut ends, mut whole_from) = (Vec::new(), Vec::new(), 0);
        for (runs, prefix) in (1..).zip(prefixes) {
            pages.extend((0..paging.groups()).map(|group| pool.find(prefix.of_group(group)).unwrap_or(NO_PAGE)));
            match pages[pages.len() - paging.groups()..].iter().position(|&page| page == NO_PAGE) {
                Some(group) if group < paging.full_groups => break,
                Some(_) => whole_from = runs,
                None => {}
            }
            ends.extend((whole_from <= paging.window_start(runs)).then_some(runs));
        }
        let with_snapshot = |&runs: &usize| {
            let parts = (0..paging.state_pages).map(|part| pool.find(prefixes[runs - 1].of_state(part)));
            Some((runs, parts.collect::<Option<_>>()?))
        };
        let (runs, snapshot) = ends.iter().rev().find_map(with_snapshot).unwrap_or_default();
        let mut table = vec![NO_PAGE; runs * paging.groups()];
        paging.held(0..table.len(), runs).for_each(|entry| table[entry] = pages[entry]);
        Hit { runs, pages: table, snapshot, branch: ends.last().copied().unwrap_or(0) }
    }

    pub(super) fn reuse(&mut self, index: usize, Hit { runs, pages, snapshot, branch }: Hit) {
        let sequence = &mut self.sequences[index];
        (sequence.cached, sequence.published, sequence.pages, sequence.branch) =
            (runs * PAGE_TOKENS, runs, pages, branch);
        if !snapshot.is_empty() {
            sequence.states = StateTable::from_snapshot(snapshot);
        }
        assert!(sequence.held_pages().all(|page| self.pool.hold(page)), "a cached page can be shared");
        sequence.reused.get_or_insert(sequence.cached);
    }

    /// Whether another choice of its request is computing pages that it could then share.
    pub(super) fn awaits_sibling(&self, index: usize) -> bool {
        let sequence = &self.sequences[index];
        let is_computing = |other: &Sequence| {
            other.request.id == sequence.request.id
                && other.is_running()
                && other.published < (other.prompt_len - 1) / PAGE_TOKENS
                && other.tokens[..other.prompt_len] == sequence.tokens[..sequence.prompt_len]
        };
        sequence.request.repeats_prompt && self.sequences[..index].iter().any(is_computing)
    }

    /// Has the step save the snapshots that fall inside its spans, as far as pages are available. Later ones go first.
    pub fn add_snapshots(&mut self, plan: &mut Plan) {
        for work in plan.work.iter_mut().filter(|work| work.tokens > 1) {
            let sequence @ &Sequence { cached, paging, .. } = &self.sequences[work.sequence];
            if paging.state_pages == 0 || !self.pool.has_cache() {
                return;
            }
            let inside = sequence.full_runs() + 1..(cached + work.tokens).div_ceil(PAGE_TOKENS);
            let wanted = inside.rev().filter(|&runs| self.wants_snapshot(sequence, runs));
            let room = (self.pool.available() / paging.state_pages).min(STATE_SLOTS_MAX - 2);
            work.snapshots = wanted.take(room).map(|runs| runs * PAGE_TOKENS - cached).collect();
            work.snapshots.reverse();
            work.snapshots.iter().for_each(|_| self.take_state_slot(work.sequence));
        }
    }

    /// Nobody knows where a reply will end, so each of its runs leaves a snapshot that replaces the one before.
    fn wants_snapshot(&self, sequence: &Sequence, runs: usize) -> bool {
        runs == sequence.last_run() || self.is_lasting(sequence, runs)
    }

    /// A prompt may come again, and where two have parted, a third is likely to.
    fn is_lasting(&self, sequence: &Sequence, runs: usize) -> bool {
        runs == (sequence.prompt_len - 1) / PAGE_TOKENS
            || runs == sequence.branch
            || runs.is_multiple_of(self.tuning.snapshot_interval)
    }

    /// Call it once the sequence has taken in the results of its `work`, which began at position `start`. It offers
    /// what is new to the cache, and releases what the sequence no longer needs.
    pub fn finish_work(&mut self, work: &ScheduledSequence, start: usize, published: &mut Published) {
        self.publish_pages(work.sequence, published);
        self.slide_windows(work.sequence, start);
        let (cached, mut current) = (self.sequences[work.sequence].cached, None);
        for (after, slot) in work.saves(&self.sequences[work.sequence]).filter(|(after, _)| start + after <= cached) {
            current = Some(slot);
            if (start + after).is_multiple_of(PAGE_TOKENS) {
                self.publish_snapshot(work.sequence, slot, (start + after) / PAGE_TOKENS, published);
            }
        }
        if let Some(current) = current {
            // A state from the end of a run may be a snapshot, which others read.
            let is_reusable = !start.is_multiple_of(PAGE_TOKENS);
            self.sequences[work.sequence].states.flip(current, is_reusable, |pages| self.pool.release(pages));
        }
    }

    fn publish_pages(&mut self, index: usize, published: &mut Published) {
        let sequence = &mut self.sequences[index];
        let groups = sequence.paging.groups();
        for entry in sequence.published * groups..sequence.full_runs() * groups {
            let (page, run) = (sequence.pages[entry], entry / groups);
            let prefix = sequence.prefixes(run + 1)[run].of_group(entry % groups);
            published.extend((page != NO_PAGE && self.pool.publish(page, prefix)).then_some((page, prefix)));
        }
        sequence.published = sequence.full_runs();
    }

    fn publish_snapshot(&mut self, index: usize, slot: usize, runs: usize, published: &mut Published) {
        let sequence = &self.sequences[index];
        if !self.pool.has_cache() || !self.wants_snapshot(sequence, runs) {
            return;
        }
        let replaces = runs * PAGE_TOKENS >= sequence.prompt_len && !self.is_lasting(sequence, runs - 1);
        let sequence = &mut self.sequences[index];
        let prefixes = sequence.prefixes(runs);
        let (prefix, replaced) = (prefixes[runs - 1], replaces.then(|| prefixes[runs - 2]));
        for (part, &page) in sequence.states.slot(slot).iter().enumerate() {
            published.extend(self.pool.publish(page, prefix.of_state(part)).then_some((page, prefix.of_state(part))));
            replaced.into_iter().for_each(|replaced| self.pool.evict(replaced.of_state(part)));
        }
    }
}
