//! `cargo bench --bench blocks -- [copies] [serving]`: moving KV blocks, each way beside its limit. The method is
//! in docs/performance.md.

mod copies;
mod serving;

#[tokio::main]
async fn main() {
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let wanted = |part: &str| parts.is_empty() || parts.iter().any(|named| named == part);
    if wanted("copies") {
        copies::transfer().await;
        copies::host().await;
        copies::disk().await;
    }
    if wanted("serving") {
        serving::tiers().await;
        serving::hand_over().await;
        serving::reconnection().await;
    }
}
