//! The worker's end of the Python package in `worker/connector`, which runs inside the engine.

mod following;
mod introduction;
mod link;
mod notice;
mod package;
mod pages;
mod table;

pub use self::following::FollowedRequest;
pub use self::introduction::{Introduction, Memory, PlacedLayer, RankTensors, SchedulerFacts};
pub use self::link::{Connector, Instructions, Notices};
pub use self::notice::{Notice, PendingLoad, PinnedBlocks};
pub use self::package::{install, listen};
pub use self::pages::{PageKey, PromptPages};
pub use self::table::BlockTable;
