//! Lets parallel tasks fill one buffer.

/// An output buffer that parallel tasks write to in parts that do not overlap.
pub(super) struct SharedOutput<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers promise that no two parts overlap.
unsafe impl<T: Send> Sync for SharedOutput<'_, T> {}

impl<'a, T> SharedOutput<'a, T> {
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self {
            start: buffer.as_mut_ptr(),
            length: buffer.len(),
            borrow: std::marker::PhantomData,
        }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[inline(always)]
    pub unsafe fn part(&self, offset: usize, length: usize) -> &'a mut [T] {
        assert!(offset + length <= self.length);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), length) }
    }
}
