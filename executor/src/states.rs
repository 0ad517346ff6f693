//! A sequence's slots of recurrent state.

use standfast_journal::{HeldStates, STATE_SLOTS_MAX};

/// Between two steps it has the current slot, and at most one spare.
#[derive(Default)]
pub struct StateTable {
    /// Each slot's pages. One that is not held has none.
    slots: Vec<Vec<u32>>,
    held: HeldStates,
    /// Those whose pages the journal has.
    recorded: HeldStates,
}

impl StateTable {
    pub fn from_snapshot(pages: Vec<u32>) -> Self {
        Self { recorded: HeldStates::default(), ..Self::recovered(0, pages) }
    }

    /// With only the current slot.
    pub fn recovered(index: usize, pages: Vec<u32>) -> Self {
        let (mut slots, held) = (vec![Vec::new(); index], HeldStates { slots: 1 << index, current: 1 << index });
        slots.push(pages);
        Self { slots, held, recorded: held }
    }

    /// Calls `record` for each slot that is new since the last call, and returns whether there was one.
    pub fn record_new(&mut self, mut record: impl FnMut(usize, &[u32])) -> bool {
        let before = std::mem::replace(&mut self.recorded, self.held);
        self.held.since(before).for_each(|index| record(index, self.slot(index)));
        before != self.held
    }

    pub fn held(&self) -> HeldStates {
        self.held
    }

    pub fn count(&self) -> usize {
        self.held.slots.count_ones() as usize
    }

    pub fn slot(&self, index: usize) -> &[u32] {
        &self.slots[index]
    }

    /// Empty before the first position.
    pub fn current(&self) -> &[u32] {
        self.held.current().map_or(&[], |index| self.slot(index))
    }

    pub fn has_spare(&self) -> bool {
        self.held.slots != self.held.current
    }

    pub fn pages(&self) -> impl Iterator<Item = u32> {
        self.slots.iter().flatten().copied()
    }

    pub fn add_spare(&mut self, pages: Vec<u32>) {
        let index = self.held.slots.trailing_ones() as usize;
        assert!(index < STATE_SLOTS_MAX, "a step's saves are bounded");
        self.slots.resize_with(self.slots.len().max(index + 1), Vec::new);
        self.slots[index] = pages;
        self.held.slots |= 1 << index;
    }

    /// Makes the slot at `index` current, and keeps the one before it as a spare if it `is_reusable`. The pages of all
    /// others go to `release`.
    pub fn flip(&mut self, index: usize, is_reusable: bool, release: impl FnMut(&[u32])) {
        let spare = if is_reusable { self.held.current } else { 0 };
        self.keep(HeldStates { slots: 1 << index | spare, current: 1 << index }, release);
    }

    pub fn drop_spares(&mut self, release: impl FnMut(&[u32])) {
        self.keep(HeldStates { slots: self.held.current, ..self.held }, release);
    }

    fn keep(&mut self, kept: HeldStates, mut release: impl FnMut(&[u32])) {
        self.held.since(kept).for_each(|index| release(&std::mem::take(&mut self.slots[index])));
        (self.held, self.recorded) = (kept, kept);
    }
}
