//! Rotary position embeddings and their scaling rules.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

/// `rope_scaling` or `rope_parameters`, as transformers 4 and 5 name it.
#[derive(Debug, Clone, Default, Deserialize)]
pub(crate) struct RopeParameters {
    pub rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

impl RopeParameters {
    fn kind(&self) -> &str {
        self.rope_type
            .as_deref()
            .or(self.legacy_type.as_deref())
            .unwrap_or("default")
    }

    /// Qwen's recipe adds YaRN to a config and leaves `max_position_embeddings` at the unscaled
    /// length.
    pub fn context_length(&self, declared: usize) -> usize {
        if self.kind() == "yarn"
            && let Some(factor) = self.factor
            && let Some(original) = self.original_max_position_embeddings
        {
            return declared.max((factor * original) as usize);
        }
        declared
    }

    fn yarn_scale(&self, factor: f64) -> f64 {
        let gain = |weight: f64| {
            if factor <= 1.0 {
                1.0
            } else {
                0.1 * weight * factor.ln() + 1.0
            }
        };
        if let Some(explicit) = self.attention_factor {
            return explicit;
        }
        match (self.mscale, self.mscale_all_dim) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
            _ => gain(1.0),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Rope {
    /// Radians per position, for each pair of a head's values.
    pub frequencies: Vec<f32>,
    pub scale: f32,
}

impl Rope {
    pub fn new(
        parameters: &RopeParameters,
        head_size: usize,
        max_positions: usize,
    ) -> Result<Self> {
        let partial = parameters.partial_rotary_factor.unwrap_or(1.0);
        ensure!(
            partial == 1.0,
            "partial_rotary_factor {partial} is not supported"
        );
        let kind = parameters.kind();
        let required = |value: Option<f64>, name: &str| {
            value
                .filter(|value| *value > 0.0)
                .with_context(|| format!("{kind} RoPE scaling needs a positive `{name}`"))
        };
        let theta = parameters.rope_theta.unwrap_or(10_000.0);
        let original = parameters
            .original_max_position_embeddings
            .unwrap_or(max_positions as f64);
        let size = head_size as f64;
        let base = (0..head_size / 2).map(|pair| theta.powf(-2.0 * pair as f64 / size));
        // Slows a frequency by `factor`, to the extent `slowed`, from 0 to 1.
        let blend = |frequency: f64, factor: f64, slowed: f64| {
            let slowed = slowed.clamp(0.0, 1.0);
            frequency * (slowed / factor + 1.0 - slowed)
        };

        let mut scale = 1.0;
        let frequencies: Vec<f64> = match kind {
            // Dynamic scaling starts beyond `max_position_embeddings`, which no request may pass.
            "default" | "dynamic" => base.collect(),
            "linear" => {
                let factor = required(parameters.factor, "factor")?;
                base.map(|frequency| frequency / factor).collect()
            }
            "llama3" => {
                let factor = required(parameters.factor, "factor")?;
                let low = required(parameters.low_freq_factor, "low_freq_factor")?;
                let high = required(parameters.high_freq_factor, "high_freq_factor")?;
                ensure!(
                    high > low,
                    "llama3 RoPE scaling needs high_freq_factor above low_freq_factor"
                );
                let scaled = |frequency: f64| {
                    let turns = original * frequency / TAU;
                    blend(frequency, factor, (high - turns) / (high - low))
                };
                base.map(scaled).collect()
            }
            "yarn" => {
                let factor = required(parameters.factor, "factor")?;
                scale = parameters.yarn_scale(factor);
                // The pair that makes this many turns over the original context.
                let pair_turning =
                    |turns: f64| size * (original / (turns * TAU)).ln() / (2.0 * theta.ln());
                let mut low = pair_turning(parameters.beta_fast.unwrap_or(32.0));
                let mut high = pair_turning(parameters.beta_slow.unwrap_or(1.0));
                if parameters.truncate.unwrap_or(true) {
                    low = low.floor();
                    high = high.ceil();
                }
                let low = low.max(0.0);
                let width = (high.min(size - 1.0) - low).max(0.001);
                base.enumerate()
                    .map(|(pair, frequency)| blend(frequency, factor, (pair as f64 - low) / width))
                    .collect()
            }
            other => bail!(
                "RoPE scaling {other:?} is not supported; use default, linear, dynamic, llama3 \
                 or yarn"
            ),
        };
        Ok(Self {
            frequencies: frequencies
                .into_iter()
                .map(|frequency| frequency as f32)
                .collect(),
            scale: scale as f32,
        })
    }

    /// The cosines, then the sines, for one position.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cos), sin) in self.frequencies.iter().zip(cosines).zip(sines) {
            let angle = f64::from(position as f32 * frequency);
            *cos = angle.cos() as f32 * self.scale;
            *sin = angle.sin() as f32 * self.scale;
        }
    }
}

/// Rotates each value of a head's first half with its partner in the second half.
pub(crate) fn rotate(head: &mut [f32], angles: &[f32]) {
    let (first, second) = head.split_at_mut(head.len() / 2);
    let (cosines, sines) = angles.split_at(first.len());
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        let rotated_a = *a * cos - *b * sin;
        *b = *b * cos + *a * sin;
        *a = rotated_a;
    }
}
