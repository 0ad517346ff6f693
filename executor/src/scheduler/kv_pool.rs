//! Who holds each KV page, and the prefix cache: the full pages, by the tokens that they hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use standfast_journal::PrefixHash;

/// Added to the time of a release, unless the page was a low-priority sequence's. So those are evicted first.
const KEPT_LONGER: u64 = 1 << 63;

/// A page that nobody holds is free, idle or withheld.
pub struct KvPagePool {
    /// As far as any has been used. The later ones are free without being listed, so a large pool is no slower to take
    /// over than a small one.
    pages: Vec<Page>,
    /// Only pages below this number have memory.
    extent: u32,
    /// The lowest goes first, so that the pool touches no more memory than it needs.
    free: BTreeSet<u32>,
    /// Pages in the prefix cache that nobody holds, by the time of their release.
    idle: BTreeMap<u64, u32>,
    /// With this many idle pages, they are evicted before free pages are used. Zero turns the cache off.
    idle_max: usize,
    /// Pages in quarantine, which an earlier executor may still write.
    withheld: Vec<u32>,
    /// The same from `extent` on, in case the pool grows.
    withheld_beyond: BTreeSet<u32>,
    cache: HashMap<PrefixHash, u32>,
    releases: u64,
}

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    prefix: Option<PrefixHash>,
    released_at: u64,
}

impl KvPagePool {
    /// The `published` pages are idle, as if they had been released in this order. It is part of every takeover's
    /// pause, so the sets are built whole.
    pub fn new(count: usize, idle_max: usize, published: &[(u32, PrefixHash)]) -> Self {
        let used = published.iter().map(|&(page, _)| page + 1).max().unwrap_or(0);
        let (mut pages, mut cache) = (vec![Page::default(); used as usize], HashMap::with_capacity(published.len()));
        for (release, &(page, prefix)) in (KEPT_LONGER + 1..).zip(published) {
            pages[page as usize].prefix = Some(prefix);
            if idle_max > 0 {
                pages[page as usize].released_at = release;
                cache.insert(prefix, page).into_iter().for_each(|twin| pages[twin as usize].released_at = 0);
            }
        }
        let released_at = |page: u32| pages[page as usize].released_at;
        let idle = published.iter().map(|&(page, _)| (released_at(page), page)).filter(|&(release, _)| release > 0);
        Self {
            extent: count as u32,
            free: (0..used).filter(|&page| released_at(page) == 0).collect(),
            idle: idle.collect(),
            idle_max,
            withheld: Vec::new(),
            withheld_beyond: BTreeSet::new(),
            cache,
            releases: published.len() as u64,
            pages,
        }
    }

    /// How many can be taken.
    pub fn available(&self) -> usize {
        self.free.len() + self.unused().len() + self.idle.len()
    }

    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    pub fn held(&self) -> usize {
        self.extent as usize - self.available() - self.withheld.len()
    }

    pub fn holders(&self, page: u32) -> usize {
        self.pages.get(page as usize).map_or(0, |page| page.holders)
    }

    /// A page to write.
    pub fn take(&mut self) -> u32 {
        let oldest = self.idle.values().next().copied();
        let free = self.free.first().copied().or(self.unused().next());
        let page = oldest.filter(|_| self.idle.len() >= self.idle_max).or(free).or(oldest);
        let page = page.expect("the caller has counted the available pages");
        self.hold(page);
        self.forget(page);
        page
    }

    /// Fails if the page is withheld, or if its holder may write it.
    pub fn hold(&mut self, page: u32) -> bool {
        self.list_through(page);
        let Page { holders, prefix, .. } = self.pages[page as usize];
        let can_hold = if holders > 0 { prefix.is_some() } else { self.unlist(page) };
        self.pages[page as usize].holders += usize::from(can_hold);
        can_hold
    }

    /// A table's last page is reused first, since it is of no use without those before it.
    pub fn release(&mut self, table: &[u32]) {
        self.release_as(table, false);
    }

    pub fn release_as(&mut self, table: &[u32], is_low_priority: bool) {
        for &page in table.iter().rev() {
            self.pages[page as usize].holders -= 1;
            if self.holders(page) > 0 {
                continue;
            }
            if self.is_cached(page) {
                self.releases += 1;
                let released_at = self.releases + if is_low_priority { 0 } else { KEPT_LONGER };
                self.pages[page as usize].released_at = released_at;
                self.idle.insert(released_at, page);
            } else {
                self.free.insert(page);
            }
        }
    }

    pub fn has_cache(&self) -> bool {
        self.idle_max > 0
    }

    pub fn find(&self, prefix: PrefixHash) -> Option<u32> {
        self.cache.get(&prefix).copied()
    }

    /// Frees the page with this prefix, if it is idle.
    pub fn evict(&mut self, prefix: PrefixHash) {
        if let Some(page) = self.find(prefix)
            && self.unlist(page)
        {
            self.forget(page);
            self.free.insert(page);
        }
    }

    /// Adds a held, full page to the prefix cache, replacing any with the same prefix. Returns whether the journal must
    /// be told.
    pub fn publish(&mut self, page: u32, prefix: PrefixHash) -> bool {
        // Without a cache the journal is still told, so that a move can copy the page while the executor works.
        if self.has_cache()
            && let Some(twin) = self.cache.insert(prefix, page)
            && self.unlist(twin)
        {
            self.free.insert(twin);
        }
        self.pages[page as usize].prefix.replace(prefix) != Some(prefix)
    }

    /// Call it while no page is held.
    pub fn forget_all(&mut self) {
        self.cache.clear();
        self.pages.iter_mut().for_each(|page| page.prefix = None);
        self.free.extend(std::mem::take(&mut self.idle).into_values());
    }

    /// Does nothing to a page that is held.
    pub fn withhold(&mut self, page: u32) {
        self.list_through(page);
        if page >= self.extent {
            self.withheld_beyond.insert(page);
        } else if self.unlist(page) {
            self.forget(page);
            self.withheld.push(page);
        }
    }

    pub fn end_quarantine(&mut self) {
        self.free.extend(self.withheld.drain(..));
        self.withheld_beyond.clear();
    }

    /// Call it while no page from `extent` on is held.
    pub fn resize(&mut self, extent: u32) {
        self.withheld_beyond.extend(self.withheld.extract_if(.., |&mut page| page >= extent));
        let listed = self.pages.len() as u32;
        for page in extent..self.extent.min(listed) {
            self.unlist(page);
            self.forget(page);
        }
        for page in self.extent..extent.min(listed) {
            if self.withheld_beyond.remove(&page) {
                self.withheld.push(page);
            } else {
                self.free.insert(page);
            }
        }
        self.extent = extent;
    }

    fn unused(&self) -> Range<u32> {
        self.pages.len() as u32..self.extent
    }

    fn list_through(&mut self, page: u32) {
        if page as usize >= self.pages.len() {
            self.free.extend(self.unused().take_while(|&unused| unused <= page));
            self.pages.resize(page as usize + 1, Page::default());
        }
    }

    /// Takes a page off the free or the idle list. Returns whether it was on one.
    fn unlist(&mut self, page: u32) -> bool {
        self.free.remove(&page) || self.idle.remove(&self.pages[page as usize].released_at).is_some()
    }

    fn is_cached(&self, page: u32) -> bool {
        self.pages[page as usize].prefix.is_some_and(|prefix| self.cache.get(&prefix) == Some(&page))
    }

    fn forget(&mut self, page: u32) {
        let is_cached = self.is_cached(page);
        if let Some(prefix) = self.pages[page as usize].prefix.take().filter(|_| is_cached) {
            self.cache.remove(&prefix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_were_never_used_cost_nothing_and_are_taken_in_order() {
        let count = u32::MAX as usize;
        let mut pool = KvPagePool::new(count, 0, &[]);
        assert!(pool.hold(2));
        pool.withhold(4);
        assert_eq!([(); 4].map(|()| pool.take()), [0, 1, 3, 5]);
        assert_eq!((pool.available(), pool.pages.len()), (count - 6, 6));

        pool.release(&[3, 5]);
        pool.resize(3);
        assert!(pool.available() == 0 && !pool.hold(6));
        pool.resize(9);
        assert_eq!([(); 5].map(|()| pool.take()), [3, 5, 6, 7, 8]);
        assert_eq!(pool.available(), 0);
    }
}
