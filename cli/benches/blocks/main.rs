//! `cargo bench --bench blocks -- [copies] [tiers] [hand-over] [pool]`: moving KV blocks, each way
//! beside its limit. The method is in docs/performance.md.

mod copies;
mod serving;

use baton_e2e::wanted;

#[tokio::main]
async fn main() {
    if wanted("copies") {
        copies::transfer().await;
        copies::host().await;
        copies::disk().await;
    }
    if wanted("tiers") {
        serving::tiers().await;
    }
    if wanted("hand-over") {
        serving::hand_over().await;
    }
    if wanted("pool") {
        serving::reconnection().await;
    }
}
