//! Checks the numbering of a worker's changes.

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Next,
    Repeat,
    /// Something was missed, and only a new snapshot can tell what.
    Gap,
}

/// The number of the last change applied.
pub(super) struct Cursor(pub u64);

impl Cursor {
    pub fn advance(&mut self, sequence: u64) -> Verdict {
        match sequence.checked_sub(self.0) {
            None | Some(0) => Verdict::Repeat,
            Some(1) => {
                self.0 = sequence;
                Verdict::Next
            }
            Some(_) => Verdict::Gap,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    #[test]
    fn only_the_next_number_is_applied() {
        let mut cursor = Cursor(4);
        assert_eq!(
            [5, 5, 3, 6, 8].map(|sequence| cursor.advance(sequence)),
            [Next, Repeat, Repeat, Next, Gap]
        );
    }
}
