//! Sets of workers.

/// A worker's number in the index. Numbers are small, and are used again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u16);

impl Slot {
    /// Its place in a list that is kept by slot.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    fn word(self) -> usize {
        self.index() / WORD_BITS
    }

    fn mask(self) -> u64 {
        1 << (self.index() % WORD_BITS)
    }
}

const WORD_BITS: usize = u64::BITS as usize;
/// As many holders as fit beside the tag and the count in 16 bytes.
const FEW: usize = 7;

/// One bit per slot.
#[derive(Clone, Default)]
pub struct SlotSet {
    words: Vec<u64>,
}

impl SlotSet {
    fn insert(&mut self, slot: Slot) {
        if self.words.len() <= slot.word() {
            self.words.resize(slot.word() + 1, 0);
        }
        self.words[slot.word()] |= slot.mask();
    }

    fn remove(&mut self, slot: Slot) {
        if let Some(word) = self.words.get_mut(slot.word()) {
            *word &= !slot.mask();
        }
    }

    fn contains(&self, slot: Slot) -> bool {
        self.words
            .get(slot.word())
            .is_some_and(|word| word & slot.mask() != 0)
    }

    pub fn is_empty(&self) -> bool {
        self.words.iter().all(|word| *word == 0)
    }

    /// Moves the members that are among `holders` to a new set.
    pub fn take_those_in(&mut self, holders: &Holders) -> Self {
        let mut taken = Self {
            words: vec![0; self.words.len()],
        };
        match holders {
            Holders::Few { count, slots } => {
                for slot in &slots[..usize::from(*count)] {
                    if self.contains(*slot) {
                        self.remove(*slot);
                        taken.insert(*slot);
                    }
                }
            }
            Holders::Many(holders) => {
                let common_words = self.words.len().min(holders.words.len());
                for word in 0..common_words {
                    taken.words[word] = self.words[word] & holders.words[word];
                    self.words[word] &= !holders.words[word];
                }
            }
        }
        taken
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        self.words.iter().enumerate().flat_map(|(word, bits)| {
            let mut unvisited = *bits;
            std::iter::from_fn(move || {
                if unvisited == 0 {
                    return None;
                }
                let bit = unvisited.trailing_zeros() as usize;
                unvisited &= !(1 << bit);
                Some(Slot((word * WORD_BITS + bit) as u16))
            })
        })
    }
}

/// The workers that hold one block. Most blocks have one, and there are millions of blocks.
pub enum Holders {
    Few { count: u8, slots: [Slot; FEW] },
    Many(Box<SlotSet>),
}

const _: () = assert!(size_of::<Holders>() == 16);

impl Default for Holders {
    fn default() -> Self {
        Self::Few {
            count: 0,
            slots: Default::default(),
        }
    }
}

impl Holders {
    /// `slot` must not be a holder yet.
    pub fn add(&mut self, slot: Slot) {
        match self {
            Self::Few { count, slots } if usize::from(*count) < FEW => {
                slots[usize::from(*count)] = slot;
                *count += 1;
            }
            Self::Few { .. } => {
                let mut holders = self.to_set();
                holders.insert(slot);
                *self = Self::Many(Box::new(holders));
            }
            Self::Many(holders) => holders.insert(slot),
        }
    }

    /// `slot` must be a holder.
    pub fn remove(&mut self, slot: Slot) {
        match self {
            Self::Few { count, slots } => {
                let place = slots
                    .iter()
                    .position(|holder| *holder == slot)
                    .expect("the inventory lists this holder");
                *count -= 1;
                slots[place] = slots[usize::from(*count)];
            }
            Self::Many(holders) => holders.remove(slot),
        }
    }

    pub fn is_empty(&self) -> bool {
        match self {
            Self::Few { count, .. } => *count == 0,
            Self::Many(holders) => holders.is_empty(),
        }
    }

    pub fn to_set(&self) -> SlotSet {
        match self {
            Self::Few { count, slots } => {
                let mut holders = SlotSet::default();
                for slot in &slots[..usize::from(*count)] {
                    holders.insert(*slot);
                }
                holders
            }
            Self::Many(holders) => SlotSet::clone(holders),
        }
    }
}
