//! Decides which group the scheduler may place next.
//!
//! Kubernetes places pods one by one, so two groups could each get half of their nodes and wait for
//! the other half for ever. So a leader is created with a scheduling gate, which is lifted only
//! while no other group is half placed. One that cannot be completed gives way to another.

use jiff::{SignedDuration, Timestamp};

use super::group::Group;

/// How long a group may keep others waiting.
pub const TURN: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
pub struct Turn<'a> {
    /// Its leader is deleted, and the one that replaces it waits behind all others.
    pub gives_way: Option<&'a Group<'a>>,
    pub admitted: Option<&'a Group<'a>>,
}

/// `groups` are oldest first.
pub fn next<'a>(groups: &'a [Group<'a>], now: Timestamp) -> Turn<'a> {
    let mut waiting = groups.iter().filter(|group| group.waits_for_its_turn());
    // A group without the gate is left to a gang scheduler.
    let placing: Vec<&Group> = groups
        .iter()
        .filter(|group| group.placing_since().is_some() && !group.is_over() && !group.is_placed())
        .collect();
    let is_overdue = |group: &Group| {
        group
            .placing_since()
            .is_some_and(|since| now > since + TURN)
    };
    match placing[..] {
        [] => Turn {
            gives_way: None,
            admitted: waiting.next(),
        },
        [only] if is_overdue(only) => {
            let rival = waiting.find(|other| !other.is_like(only));
            Turn {
                gives_way: rival.map(|_| only),
                admitted: rival,
            }
        }
        [_] => Turn::default(),
        // Groups that had been placed have lost pods.
        _ => {
            let overdue = placing.into_iter().rev().filter(|group| is_overdue(group));
            Turn {
                gives_way: overdue.min_by_key(|group| group.placed_members()),
                admitted: None,
            }
        }
    }
}
