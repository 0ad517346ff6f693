//! Which of a request's slots of recurrent state are in use.

/// The current one, and what one step may write.
pub const STATE_SLOTS_MAX: usize = 17;

/// Which of a request's state slots have pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct HeldStates {
    /// A bit for each.
    pub slots: u32,
    /// The bit of the one with the state after the cached positions. Zero before the first of those.
    pub current: u32,
}

impl HeldStates {
    /// Those that the next step may write.
    pub fn spares(self) -> impl Iterator<Item = usize> {
        members(self.slots & !self.current)
    }

    pub fn current(self) -> Option<usize> {
        members(self.current).next()
    }

    /// Those that it has gained since `before`.
    pub fn since(self, before: Self) -> impl Iterator<Item = usize> {
        members(self.slots & !before.slots)
    }
}

fn members(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let first = bits.trailing_zeros() as usize;
        bits &= bits.wrapping_sub(1);
        (first < STATE_SLOTS_MAX).then_some(first)
    })
}
