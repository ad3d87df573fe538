//! The router's picture of its workers, and its links to them.
//!
//! ```text
//! membership ──▶ link ──▶ member ──▶ migration     dispatch, pinning, clear, topology
//!                           │                                   │
//!                           └──▶ shared ──▶ registry ◀──────────┘
//!                                             │
//!                                 worker ◀────┴──▶ baton_routing::Picker
//!                                   └──▶ session ──▶ order ──▶ revision
//! ```

mod abilities;
mod absence;
mod adapters;
mod canary;
mod clear;
mod comparison;
mod conversation;
mod cursor;
mod dispatch;
mod front_end;
mod hints;
mod link;
mod member;
mod membership;
mod migration;
mod order;
mod pairing;
mod pinning;
mod registry;
mod rendering;
mod revision;
mod session;
mod shared;
mod spending;
mod steering;
mod subscription;
mod topology;
mod worker;

pub use baton_routing::{Eligible, WorkerClass};

pub use self::absence::Absent;
pub use self::clear::{Cleared, Selection};
pub use self::conversation::Conversation;
pub use self::dispatch::{Assignment, Attempt, Dispatch, Unplaced};
pub use self::order::{Order, SharedOrder};
pub use self::pinning::{PinnedRevision, ServedModel};
pub use self::rendering::Unrendered;
pub use self::revision::Revision;
pub use self::session::Session;
pub use self::shared::Fleet;
