//! What the simulated model keeps in its pages, and what a row makes of that.

use std::hash::{DefaultHasher, Hash, Hasher};

use standfast_device::PAGE_TOKENS;
use standfast_journal::Paging;

/// A full group and two with a window, as in Gemma.
pub const WINDOWS: Paging = Paging { window_groups: 2, window_runs: 1, ..Paging::PLAIN };
pub const ONLY_WINDOWS: Paging = Paging { full_groups: 0, window_groups: 1, ..WINDOWS };
pub const STATE: Paging = Paging { state_pages: 2, ..Paging::PLAIN };
pub const WINDOWS_AND_STATE: Paging = Paging { window_groups: 1, window_runs: 2, ..STATE };

pub fn cell_of(paging: Paging, table: &[u32], group: usize, position: usize) -> usize {
    table[position / PAGE_TOKENS * paging.groups() + group] as usize * PAGE_TOKENS + position % PAGE_TOKENS
}

pub fn cells_of(pages: &[u32]) -> impl Iterator<Item = usize> {
    pages.iter().flat_map(|&page| page as usize * PAGE_TOKENS..(page as usize + 1) * PAGE_TOKENS)
}

/// What a group's cell holds for a token.
pub fn stored(group: usize, token: u32) -> u32 {
    token + 1000 * group as u32
}

/// The longest that the paging allows.
pub fn window(paging: Paging) -> usize {
    paging.window_runs * PAGE_TOKENS + 1
}

pub fn next_state(state: u32, token: u32) -> u32 {
    (state ^ token).wrapping_mul(0x9e37_79b1).rotate_left(13).wrapping_add(1)
}

/// What the cells of a slot hold.
pub fn spread(state: u32) -> impl Iterator<Item = u32> {
    (0..).map(move |index| state.wrapping_add(index))
}

/// The state in a slot's cells. Any wrong cell makes it wrong.
pub fn gather(mut cells: impl Iterator<Item = u32>) -> u32 {
    let state = cells.next().unwrap_or(0);
    cells
        .zip(spread(state).skip(1))
        .filter(|(cell, right)| cell != right)
        .fold(state, |state, (cell, _)| next_state(state, cell))
}

/// Adds a row's window and state to the hash of its full groups. `read` takes a group and a position.
pub fn finish_row(
    (paging, window): (Paging, usize),
    mut hasher: DefaultHasher,
    (position, state): (usize, u32),
    read: impl Fn(usize, usize) -> u32,
) -> DefaultHasher {
    for group in paging.full_groups..paging.groups() {
        ((position + 1).saturating_sub(window)..=position)
            .map(|at| read(group, at))
            .fold(0, next_state)
            .hash(&mut hasher);
    }
    if paging.state_pages > 0 {
        state.hash(&mut hasher);
    }
    hasher
}

/// What it gives as the log-probability of any known token after these.
pub fn score(paging: Paging, tokens: &[u32]) -> f32 {
    let mut hasher = DefaultHasher::new();
    for &token in tokens {
        (0..paging.full_groups).for_each(|group| stored(group, token).hash(&mut hasher));
    }
    let last = (tokens.len() - 1, tokens.iter().copied().fold(0, next_state));
    finish_row((paging, window(paging)), hasher, last, |group, at| stored(group, tokens[at])).finish() as u16 as f32
}
