//! The ranges of age by which reuse is counted.

use std::sync::LazyLock;

pub const AGE_RANGES: usize = 56;
/// In seconds. The last range ends after four hours.
const FIRST_END: f64 = 0.05;
const RANGES_PER_DOUBLING: f64 = 3.0;

/// A figure for each range.
pub type ByAge = [f64; AGE_RANGES];

static ENDS: LazyLock<ByAge> = LazyLock::new(|| {
    std::array::from_fn(|range| FIRST_END * (range as f64 / RANGES_PER_DOUBLING).exp2())
});

pub fn end(range: usize) -> f64 {
    ENDS[range]
}

pub fn start(range: usize) -> f64 {
    range.checked_sub(1).map_or(0.0, end)
}

/// It is [`AGE_RANGES`] for an age beyond the last.
pub fn range_of(age: f64) -> usize {
    ENDS.partition_point(|end| *end <= age)
}

/// The seconds that a block spends in each range while it grows from one age to another.
pub fn between(from: f64, to: f64) -> impl Iterator<Item = (usize, f64)> {
    (range_of(from)..AGE_RANGES.min(range_of(to) + 1))
        .map(move |range| (range, to.min(end(range)) - from.max(start(range))))
}
