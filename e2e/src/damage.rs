//! Ways in which stored or sent blocks go bad.

/// Any place inside a block would do.
const DAMAGED_BYTE: usize = 100;

#[derive(Debug, Clone, Copy)]
pub enum Damage {
    FlipABit,
    Truncate,
    Zero,
    Swap,
}

impl Damage {
    pub const ALL: [Self; 4] = [Self::FlipABit, Self::Truncate, Self::Zero, Self::Swap];

    /// Damages the block at `index`, and the next one too for `Truncate` and `Swap`.
    pub fn apply(self, blocks: &mut [Vec<u8>], index: usize) {
        match self {
            Self::FlipABit => blocks[index][DAMAGED_BYTE] ^= 0b100,
            Self::Truncate => {
                blocks[index].truncate(DAMAGED_BYTE);
                blocks[index + 1].clear();
            }
            Self::Zero => blocks[index].fill(0),
            Self::Swap => blocks.swap(index, index + 1),
        }
    }
}
