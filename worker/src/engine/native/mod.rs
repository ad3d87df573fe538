//! The engines that run on Baton's own scheduler: the native one, on a CPU or a GPU, and
//! `Simulated`.

pub mod cpu;
mod executor;
pub mod gpu;
#[cfg(test)]
mod liveness;
mod picking;
mod scoring;
pub mod simulated;
pub mod step_loop;
