//! Memory that is reached by copying rather than by reference.

use std::io;

/// A GPU's memory, or memory that an engine has shared. Both copies are complete when they return.
pub trait Region: Send + Sync {
    fn bytes(&self) -> usize;
    /// Each part is an offset, and the bytes to fill from there.
    fn gather(&self, parts: Vec<(usize, &mut [u8])>) -> io::Result<()>;
    /// Each part is an offset, and the bytes to write there.
    fn scatter(&self, parts: Vec<(usize, &[u8])>) -> io::Result<()>;
}
