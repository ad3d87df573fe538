//! Ways in which stored or sent blocks go bad.

#[derive(Debug, Clone, Copy)]
pub enum Damage {
    FlipABit,
    Truncate,
    Zero,
    Swap,
}

impl Damage {
    pub const ALL: [Self; 4] = [Self::FlipABit, Self::Truncate, Self::Zero, Self::Swap];

    /// Damages the block at `index`, and perhaps the next.
    pub fn apply(self, blocks: &mut [Vec<u8>], index: usize) {
        match self {
            Self::FlipABit => blocks[index][100] ^= 4,
            Self::Truncate => {
                blocks[index].truncate(100);
                blocks[index + 1].clear();
            }
            Self::Zero => blocks[index].fill(0),
            Self::Swap => blocks.swap(index, index + 1),
        }
    }
}
