//! Which device has the current KV pages, and how they migrate while an executor works on them.
//!
//! An *allocation* is one set of weights and KV pages on one device. Each executor is started for one, and works only
//! while the journal names it. One word holds that number and the stage of a move, so a move is done by one atomic
//! operation or not at all, whoever dies.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::{Extent, Journal, Writer};

/// The process that sets each stage is in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MigrationStage {
    /// The move is done (migrator) or called off (keeper).
    Closed,
    /// The new allocation is being filled, and has no executor yet (keeper).
    Filling,
    /// It has an executor (keeper), or a pause has ended too soon (executor).
    ExecutorReady,
    /// The executor is to stand still after its step (migrator).
    PauseRequested,
    /// The executor stands still (executor).
    Paused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MigrationState {
    pub allocation_number: u32,
    /// The highest number that has been given out. During a migration, that of its destination.
    pub latest: u32,
    pub stage: MigrationStage,
}

const NUMBER_BITS: u32 = 30;

impl MigrationState {
    fn from_word(word: u64) -> Self {
        use MigrationStage::*;
        let number = |shift: u32| (word >> shift) as u32 % (1 << NUMBER_BITS);
        let stage =
            [Closed, Filling, ExecutorReady, PauseRequested, Paused].get(number(2 * NUMBER_BITS) as usize).copied();
        Self { allocation_number: number(0), latest: number(NUMBER_BITS), stage: stage.unwrap_or(Closed) }
    }

    fn to_word(self) -> u64 {
        u64::from(self.allocation_number)
            | u64::from(self.latest) << NUMBER_BITS
            | (self.stage as u64) << (2 * NUMBER_BITS)
    }

    /// The stage of the migration to that allocation.
    pub fn stage_of(self, goal: u32) -> MigrationStage {
        if self.latest == goal { self.stage } else { MigrationStage::Closed }
    }
}

impl Journal {
    pub fn migration_state(&self) -> MigrationState {
        MigrationState::from_word(self.header().migration_state.load(Acquire))
    }

    /// Gives the new allocation's number.
    pub fn begin_migration(&self) -> u32 {
        let open = |now: MigrationState| {
            Some(MigrationState { latest: now.latest + 1, stage: MigrationStage::Filling, ..now })
        };
        self.change_migration_state(open).map_or(0, |changed| changed.latest)
    }

    /// Says whether the move was at stage `from`.
    pub fn advance_migration(&self, goal: u32, from: MigrationStage, stage: MigrationStage) -> bool {
        self.change_migration_state(|now| (now.stage_of(goal) == from).then_some(MigrationState { stage, ..now }))
            .is_some()
    }

    /// Fails if the pause has ended meanwhile.
    pub fn commit_migration(&self, goal: u32) -> bool {
        let done = MigrationState { allocation_number: goal, latest: goal, stage: MigrationStage::Closed };
        self.change_migration_state(|now| (now.stage_of(goal) == MigrationStage::Paused).then_some(done)).is_some()
    }

    /// After this the allocation stays as it is, even if the migrator lives.
    pub fn end_migration(&self) {
        self.change_migration_state(|now| Some(MigrationState { stage: MigrationStage::Closed, ..now }));
    }

    /// Leaves the present allocation for one that has no memory yet.
    pub fn abandon_allocation(&self) {
        self.change_migration_state(|MigrationState { latest, .. }| {
            Some(MigrationState { allocation_number: latest + 1, latest: latest + 1, stage: MigrationStage::Closed })
        });
    }

    fn change_migration_state(
        &self,
        change: impl Fn(MigrationState) -> Option<MigrationState>,
    ) -> Option<MigrationState> {
        let change = |word| change(MigrationState::from_word(word));
        let before =
            self.header().migration_state.try_update(AcqRel, Acquire, |word| change(word).map(MigrationState::to_word));
        before.ok().and_then(change)
    }

    /// The full pages, each with a number that changes whenever its contents may have.
    pub fn full_pages(&self) -> impl Iterator<Item = (u32, u64)> {
        (0..).zip(self.page_records()).filter_map(|(page, record)| {
            let version = record.version.load(Acquire);
            record.prefix().map(|_| (page, version))
        })
    }

    /// The other pages that hold positions or the state of some request. It is exact only during a pause.
    pub fn partial_pages(&self) -> Vec<u32> {
        let mut pages = Vec::new();
        for slot in 0..self.dims().slots {
            let progress = self.progress(slot).unwrap_or_default();
            pages.extend(self.pages_of(slot, progress, 0..progress.cached.div_ceil(self.dims().page_tokens)));
            let state = progress.states.current().into_iter().flat_map(|state| self.state_entries(slot, state));
            pages.extend(state.map(|(_, entry)| entry.load(Relaxed) as u32));
        }
        pages.retain(|&page| self.page_records().get(page as usize).is_some_and(|record| record.prefix().is_none()));
        pages
    }

    pub fn extent(&self) -> Extent {
        let Extent { serial, pages } = bytemuck::cast(self.header().extent.load(Acquire));
        Extent { serial, pages: pages.min(self.dims().pages as u32) }
    }

    /// For the keeper. The pages must hold a whole context.
    pub fn set_extent(&self, extent: Extent) {
        self.header().extent.store(bytemuck::cast(extent), Release);
    }

    /// Whether nothing refers to a page beyond the extent, or will.
    pub fn is_within_extent(&self) -> bool {
        self.header().extent_applied.load(Acquire) == u64::from(self.extent().serial)
    }
}

impl Writer<'_> {
    /// Call it once a commit has taken the pages beyond the extent out of every table.
    pub fn keep_within(&mut self, extent: Extent) {
        (extent.pages..self.journal.dims().pages as u32).for_each(|page| self.unpublish(page));
        self.journal.set(&self.journal.header().extent_applied, extent.serial.into());
    }
}

#[cfg(test)]
mod tests {
    use super::MigrationStage::*;
    use super::*;
    use crate::{JournalDims, Paging, PrefixHash, Request};

    fn journal() -> Journal {
        Journal::create(JournalDims {
            slots: 1,
            context: 64,
            pages: 4,
            page_tokens: 32,
            paging: Paging::PLAIN,
            vector_len: 0,
        })
        .unwrap()
    }

    fn paused(journal: &Journal) -> u32 {
        let goal = journal.begin_migration();
        assert!(journal.advance_migration(goal, Filling, Paused));
        goal
    }

    #[test]
    fn a_migrator_cannot_finish_after_its_pause_or_its_move_has_ended() {
        let journal = journal();
        let first = paused(&journal);
        assert!(journal.advance_migration(first, Paused, ExecutorReady) && !journal.commit_migration(first));
        let second = paused(&journal);
        journal.end_migration();
        assert!(!journal.commit_migration(second) && !journal.advance_migration(second, ExecutorReady, PauseRequested));
        let third = paused(&journal);
        assert!(!journal.commit_migration(second) && journal.migration_state().allocation_number == 0);
        assert!(journal.commit_migration(third));
        journal.end_migration();
        assert_eq!(
            journal.migration_state(),
            MigrationState { allocation_number: third, latest: third, stage: Closed }
        );
    }

    #[test]
    fn a_page_that_is_filled_again_with_the_same_prefix_has_another_version() {
        let journal = journal();
        let (mut writer, prefix) = (Writer::take_over(&journal), PrefixHash::empty(&Request::default()));
        writer.publish(2, prefix);
        let before: Vec<_> = journal.full_pages().collect();
        writer.ack_invalidations(0);
        assert_eq!(journal.full_pages().count(), 0);
        writer.publish(2, prefix);
        assert!(before.len() == 1 && journal.full_pages().all(|(page, version)| page == 2 && version != before[0].1));
    }
}
