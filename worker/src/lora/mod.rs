//! LoRA adapters. In this crate an *adapter* stands between the worker and an external engine, so
//! these are called *LoRAs*.
//!
//! ```text
//! the pool's list ──▶ catalogue: fetch, digest and try each ──▶ what routers are told
//!                                      │
//!        a request ──▶ library: the few that are loaded ──▶ a copy of its files ──▶ engine
//! ```
//!
//! Everything but the list knows a LoRA by the digest of its files. So new weights under an old name
//! are another LoRA, with other blocks.

mod catalogue;
mod copies;
mod files;
mod host;
mod library;

pub use self::catalogue::{List, start};
pub use self::copies::Copies;
pub use self::host::{LoadedLora, LoraHost, SimulatedHost};
pub use self::library::Library;
