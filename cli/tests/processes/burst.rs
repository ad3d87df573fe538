//! Bursts with shared prefixes on small caches, and fairness on a worker.
