//! The commands that talk to a router's admin port.

pub mod calibrate;
pub mod clear;
mod connection;
pub mod explain;
pub mod status;
