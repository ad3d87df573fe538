//! Keeps the few cheapest of what it is offered.

pub struct Cheapest<T> {
    keep: usize,
    /// Cheapest first. Of equal ones, the earlier offer comes first.
    items: Vec<Priced<T>>,
    /// The highest cost that it has, once it is full. Most offers are turned down by this alone.
    cutoff: Option<f64>,
}

struct Priced<T> {
    cost: f64,
    item: T,
}

impl<T> Cheapest<T> {
    pub fn new(keep: usize) -> Self {
        Self {
            keep,
            items: Vec::with_capacity(keep + 1),
            cutoff: None,
        }
    }

    #[inline]
    pub fn offer(&mut self, cost: f64, item: T) {
        if self.cutoff.is_none_or(|cutoff| cost < cutoff) {
            self.insert(cost, item);
        }
    }

    #[cold]
    fn insert(&mut self, cost: f64, item: T) {
        let place = self.items.partition_point(|kept| kept.cost <= cost);
        self.items.insert(place, Priced { cost, item });
        self.items.truncate(self.keep);
        if self.items.len() == self.keep {
            self.cutoff = self.items.last().map(|kept| kept.cost);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.items.into_iter().map(|kept| kept.item)
    }
}
