//! What it costs to bring a request's LoRA adapter into each worker's engine.

/// What a worker that can serve the adapter says of it.
#[derive(Debug, Clone, Copy)]
pub struct AdapterOffer {
    pub is_loaded: bool,
    pub load_seconds: f64,
    /// How full the engine is of adapters, from 0 to 1.
    pub occupancy: f64,
}

/// In seconds, for each of the `offers`.
///
/// The fuller an engine, the sooner this load pushes out another adapter, which must then be loaded
/// again. That spreads adapters over the workers. All get the mean of their load times, since each
/// has measured it only once, and the luckiest would get every adapter.
pub fn adapter_costs(offers: &[Option<AdapterOffer>]) -> Vec<Option<f64>> {
    let times = offers.iter().flatten().map(|offer| offer.load_seconds);
    let load_seconds = times.sum::<f64>() / offers.iter().flatten().count() as f64;
    let cost = |offer: AdapterOffer| {
        if offer.is_loaded {
            0.0
        } else {
            load_seconds * (1.0 + offer.occupancy)
        }
    };
    offers.iter().map(|offer| offer.map(cost)).collect()
}
