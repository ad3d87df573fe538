//! Which pools a conversation goes to, when some of them are canaries.

use crate::discovery::Pool;

/// `pools` are one model's, either all for prefill or none, in the order of their names. The result
/// is what to try in turn: the conversation's own canary, the pools that are no canaries, and the
/// other canaries. A canary with 0% is in none of them.
pub fn in_order<'a>(pools: &[&'a Pool], percentile: u32) -> [Vec<&'a Pool>; 3] {
    let [mut own, mut stable, mut others] = <[Vec<&Pool>; 3]>::default();
    // Canaries take their percentiles from either end in turn, so that two can grow and shrink
    // without moving each other's conversations.
    let mut distances = [percentile, 99 - percentile].map(i64::from);
    let mut end = 0;
    for pool in pools.iter().copied() {
        let Some(percent) = pool.canary_percent.map(i64::from) else {
            stable.push(pool);
            continue;
        };
        if own.is_empty() && (0..percent).contains(&distances[end]) {
            own.push(pool);
        } else if percent > 0 {
            others.push(pool);
        }
        distances[end] -= percent;
        end = 1 - end;
    }
    [own, stable, others]
}

#[cfg(test)]
mod tests {
    use baton_crds::Role;

    use super::*;

    /// By percentile, the index of the pool that is tried first.
    fn first_choices(percents: &[Option<u8>]) -> Vec<Option<usize>> {
        let pool = |(index, percent): (usize, &Option<u8>)| Pool {
            name: index.to_string(),
            model: "m".into(),
            role: Role::Both,
            adapters: Vec::new(),
            canary_percent: *percent,
            awaited: 0,
        };
        let pools: Vec<Pool> = percents.iter().enumerate().map(pool).collect();
        let pools = Vec::from_iter(&pools);
        let first = |percentile| {
            in_order(&pools, percentile)
                .concat()
                .first()?
                .name
                .parse()
                .ok()
        };
        (0..100).map(first).collect()
    }

    #[test]
    fn each_canary_gets_its_share_and_the_others_get_the_rest() {
        let choices = first_choices(&[Some(10), None, Some(5), Some(20), Some(0)]);
        let count = |pool| {
            choices
                .iter()
                .filter(|choice| **choice == Some(pool))
                .count()
        };
        assert_eq!([0, 1, 2, 3, 4].map(count), [10, 65, 5, 20, 0]);
    }

    #[test]
    fn raising_a_share_moves_only_what_it_must() {
        let before = first_choices(&[Some(10), Some(20), None]);
        let after = first_choices(&[Some(40), Some(20), None]);
        let moved = before.iter().zip(&after).filter(|(old, new)| old != new);
        assert_eq!(Vec::from_iter(moved), [(&Some(2), &Some(0)); 30]);
    }

    #[test]
    fn a_canary_alone_serves_everything_unless_it_has_no_share() {
        assert_eq!(first_choices(&[Some(10)]), [Some(0); 100]);
        assert_eq!(first_choices(&[Some(0)]), [None; 100]);
    }
}
