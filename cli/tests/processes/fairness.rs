//! Admission in the router.
