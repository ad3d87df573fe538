//! Picks the next token from a row of logits.

/// The draw depends only on the seed and the position, so any worker can go on from any token.
#[derive(Debug, Clone, Copy)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 is no limit.
    pub top_k: usize,
    pub min_p: f32,
    pub seed: u64,
}

impl Sampling {
    /// Applies the temperature, `min_p`, `top_k` and `top_p` in that order, as vLLM does.
    pub fn pick(&self, logits: &[f32], position: usize) -> u32 {
        let (best, peak) =
            (0..)
                .zip(logits)
                .fold((0, f32::NEG_INFINITY), |top, (token, &logit)| {
                    if logit > top.1 { (token, logit) } else { top }
                });
        if self.temperature <= 0.0 {
            return best;
        }
        let weights = logits
            .iter()
            .map(|logit| ((logit - peak) / self.temperature).exp());
        let mut candidates: Vec<Candidate> = (0..)
            .zip(weights)
            .filter(|(_, weight)| *weight >= self.min_p && *weight > 0.0)
            .collect();
        if (1..candidates.len()).contains(&self.top_k) {
            candidates.select_nth_unstable_by(self.top_k, likelier_first);
            candidates.truncate(self.top_k);
            candidates.sort_unstable_by(likelier_first);
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, f64::from(self.top_p));
        }
        let chosen = reaching(&candidates, self.uniform(position) * total(&candidates));
        candidates.get(chosen).map_or(best, |(token, _)| *token)
    }

    pub(crate) fn uniform(&self, position: usize) -> f64 {
        uniform(self.seed, position)
    }
}

type Candidate = (u32, f32);

fn likelier_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates
        .iter()
        .map(|(_, weight)| f64::from(*weight))
        .sum()
}

/// The index of the candidate at which the running total reaches `mass`.
fn reaching(candidates: &[Candidate], mut mass: f64) -> usize {
    let reached = |(_, weight): &Candidate| {
        mass -= f64::from(*weight);
        mass <= 0.0
    };
    candidates
        .iter()
        .position(reached)
        .unwrap_or(candidates.len())
}

fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f64) {
    let total = total(candidates);
    // Tokens below this cannot add up to the excluded mass, so most of the vocabulary is never sorted.
    let negligible = (1.0 - top_p) * total / candidates.len() as f64;
    candidates.retain(|(_, weight)| f64::from(*weight) >= negligible);
    candidates.sort_unstable_by(likelier_first);
    candidates.truncate(reaching(candidates, top_p * total) + 1);
}

/// In (0, 1].
fn uniform(seed: u64, position: usize) -> f64 {
    let digest = blake3::hash([seed.to_le_bytes(), (position as u64).to_le_bytes()].as_flattened());
    let bits = u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("32 bytes hold 8"));
    ((bits >> 11) + 1) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling = Sampling {
        temperature: 1.0,
        top_p: 1.0,
        top_k: 0,
        min_p: 0.0,
        seed: 1,
    };

    fn assert_shares(sampling: Sampling, weights: [f32; 4]) {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut shares = [0.0; 4];
        (0..20_000).for_each(|position| {
            shares[sampling.pick(&logits, position) as usize] += 1.0 / 20_000.0
        });
        let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
        let close = |(share, want): (&f32, f32)| {
            (share - want).abs() < 0.012 && (*share == 0.0) == (want == 0.0)
        };
        assert!(
            shares.iter().zip(expected).all(close),
            "{sampling:?} gave {shares:?}"
        );
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_shares(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(
            Sampling {
                temperature: 0.0,
                ..PLAIN
            },
            [0.0, 1.0, 0.0, 0.0],
        );
        assert_shares(
            Sampling {
                temperature: 0.5,
                ..PLAIN
            },
            [1.0, 16.0, 4.0, 9.0],
        );
        assert_shares(
            Sampling {
                top_p: 0.75,
                ..PLAIN
            },
            [0.0, 4.0, 2.0, 3.0],
        );
        assert_shares(
            Sampling {
                top_p: 0.01,
                ..PLAIN
            },
            [0.0, 1.0, 0.0, 0.0],
        );
        assert_shares(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(
            Sampling {
                min_p: 0.4,
                ..PLAIN
            },
            [0.0, 4.0, 2.0, 3.0],
        );
    }

    #[test]
    fn the_seed_decides_the_draws() {
        let draws = |seed| {
            Vec::from_iter(
                (0..32).map(|position| Sampling { seed, ..PLAIN }.pick(&[0.0; 9], position)),
            )
        };
        assert_eq!(draws(1), draws(1));
        assert_ne!(draws(1), draws(2));
    }
}
