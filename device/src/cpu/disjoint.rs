use std::marker::PhantomData;
use std::slice;

/// A mutable slice whose parts are written by different threads, in a pattern that `split_at_mut` cannot express.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: threads get at the values only through parts, whose callers keep writers apart from all others.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps this one may be in use while it is.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, offset: usize, len: usize) -> &mut [T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the part is inside the slice, which `self` borrows exclusively; the caller excludes overlaps.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset), len) }
    }

    /// # Safety
    /// No [`Self::part`] that overlaps this one may be in use while it is.
    #[inline(always)]
    pub unsafe fn shared_part(&self, offset: usize, len: usize) -> &[T] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the part is inside the slice, which `self` borrows exclusively; the caller excludes writers.
        unsafe { slice::from_raw_parts(self.start.add(offset), len) }
    }
}
