//! Ends a test's process when its threads wait for each other's `parking_lot` locks.
//!
//! It needs the feature `deadlock-detection`, which only dev-dependencies turn on.

/// Starts a thread that looks for a deadlock once a second. It prints the cycle, and aborts the
/// process. Without the feature, and in benchmarks, it does nothing.
pub fn abort_on_deadlock() {
    #[cfg(feature = "deadlock-detection")]
    if cfg!(debug_assertions) {
        std::thread::spawn(|| {
            eprintln!("{}", wait_for_deadlock());
            std::process::abort();
        });
    }
}

/// Returns its description. The test harness looks for the first two words in a process's log.
#[cfg(feature = "deadlock-detection")]
fn wait_for_deadlock() -> String {
    loop {
        std::thread::sleep(std::time::Duration::from_secs(1));
        if let Some(cycle) = parking_lot::deadlock::check_deadlock().first() {
            let mut description = format!("deadlock detected among {} threads", cycle.len());
            for thread in cycle {
                description += &format!("\none of them waits here:\n{:?}", thread.backtrace());
            }
            return description;
        }
    }
}

#[cfg(all(test, feature = "deadlock-detection"))]
mod tests {
    use std::sync::Barrier;

    use parking_lot::Mutex;

    #[test]
    fn two_locks_taken_in_both_orders_are_reported_with_the_place() {
        static FIRST: Mutex<()> = Mutex::new(());
        static SECOND: Mutex<()> = Mutex::new(());
        static BOTH_HOLD_ONE: Barrier = Barrier::new(2);
        fn lock_in_order(outer: &Mutex<()>, inner: &Mutex<()>) {
            let _outer = outer.lock();
            BOTH_HOLD_ONE.wait();
            let _inner = inner.lock();
        }
        std::thread::spawn(|| lock_in_order(&FIRST, &SECOND));
        std::thread::spawn(|| lock_in_order(&SECOND, &FIRST));
        let description = super::wait_for_deadlock();
        assert!(description.starts_with("deadlock detected among 2 threads"));
        assert!(description.contains("lock_in_order"), "{description}");
    }
}
