//! Requests that are built to cost too much.
