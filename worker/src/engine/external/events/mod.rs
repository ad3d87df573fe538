//! An engine's KV events, and the picture of its cache that they add up to. vLLM and SGLang send
//! them in the same format.

mod decode;
mod follower;
mod mirror;
#[cfg(test)]
mod tests;

pub use self::follower::{Endpoints, follow};
pub use self::mirror::{Mirror, UNKNOWN_KIND};
