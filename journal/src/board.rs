use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use standfast_ipc::{SharedBytes, SharedMemory};

/// Shows which executors have work, so that they split the cores instead of spinning against each other.
///
/// An executor's results do not depend on its number of threads, so its share may change at any moment.
pub struct CoreBoard {
    bytes: SharedBytes,
    seats: usize,
    seat: usize,
}

impl CoreBoard {
    pub fn create(seats: usize) -> io::Result<SharedMemory> {
        SharedMemory::create("cores", seats)
    }

    pub fn open(memory: SharedMemory, seat: usize) -> io::Result<Self> {
        Ok(Self { seats: memory.size()?, bytes: SharedBytes::map(memory)?, seat })
    }

    pub fn set_busy(&self, busy: bool) {
        self.flags()[self.seat].store(busy.into(), Relaxed);
    }

    /// This seat's part of `threads`, at least one.
    pub fn share(&self, threads: usize) -> usize {
        let busy = |flags: &[AtomicU8]| flags.iter().filter(|flag| flag.load(Relaxed) != 0).count();
        let (before, after) = (busy(&self.flags()[..self.seat]), busy(&self.flags()[self.seat + 1..]));
        let sharing = before + 1 + after;
        (threads / sharing + usize::from(before < threads % sharing)).max(1)
    }

    fn flags(&self) -> &[AtomicU8] {
        self.bytes.records(0, self.seats)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn busy_seats_split_the_threads() {
        let memory = CoreBoard::create(3).unwrap();
        let open = |seat| CoreBoard::open(memory.as_fd().try_clone_to_owned().unwrap().into(), seat).unwrap();
        let seats = [0, 1, 2].map(open);
        seats[2].set_busy(true);
        assert_eq!(seats[2].share(5), 5);
        seats[0].set_busy(true);
        assert_eq!([seats[0].share(5), seats[2].share(5)], [3, 2]);
        seats[1].set_busy(true);
        assert_eq!(seats.each_ref().map(|seat| seat.share(2)), [1, 1, 1]);
    }
}
