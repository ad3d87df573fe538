//! Engines that run as a child of the worker.
