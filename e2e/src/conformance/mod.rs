//! What every external engine must do behind a worker.
//!
//! `cargo test` runs it on the scripted engine, and `e2e/run` on each real one. A real engine takes
//! most of a minute to start, so each entry point has several stages.

pub mod groups;
mod hand_over;
mod layouts;
mod one_worker;
mod other_workers;
mod scoring;
pub mod smollm2;
mod subject;

pub use self::hand_over::prefill_and_decode_workers;
pub use self::layouts::{Layouts, hand_over_and_host_tier};
pub use self::one_worker::one_worker_with_tiers;
pub use self::other_workers::shared_pool_and_peer;
pub use self::scoring::scores_a_text_as_it_generated_it;
pub use self::subject::{
    Subject, at_rest, descendants, find_process, is_running, request, take_out_of_service,
};
