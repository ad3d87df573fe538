//! How a request wants its tokens drawn.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use baton_protocol::wire::Sampling;

use super::{ApiError, Body, require};
use crate::text::SamplingDefaults;

const MAX_BIASES: usize = 16_384;

/// Where one is `None`, the model's default applies.
pub struct SamplingChoices {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: HashMap<u32, f32>,
    seed: u64,
}

impl SamplingChoices {
    /// Without a seed, one is drawn here, so that every worker that takes the request draws alike.
    pub(super) fn take(body: &mut Body) -> Result<Self, ApiError> {
        let seed = match &body.seed {
            Some(seed) => seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)),
            None => Some(fastrand::u64(..)),
        };
        require(body.top_k.is_none_or(|top_k| top_k >= -1), "top_k", || {
            "must be positive, or 0 or -1 for no limit".into()
        })?;
        let logit_bias = body.logit_bias.take().unwrap_or_default();
        require(logit_bias.len() <= MAX_BIASES, "logit_bias", || {
            format!("must have at most {MAX_BIASES} entries")
        })?;
        logit_bias
            .values()
            .try_for_each(|bias| within("logit_bias", Some(*bias), -100.0..=100.0).map(drop))?;
        Ok(Self {
            temperature: within("temperature", body.temperature, 0.0..=2.0)?,
            top_p: within("top_p", body.top_p, 0.0..=1.0)?,
            top_k: body.top_k,
            min_p: within("min_p", body.min_p, 0.0..=1.0)?,
            repetition_penalty: within(
                "repetition_penalty",
                body.repetition_penalty,
                0.01..=100.0,
            )?,
            presence_penalty: within("presence_penalty", body.presence_penalty, -2.0..=2.0)?
                .unwrap_or(0.0),
            frequency_penalty: within("frequency_penalty", body.frequency_penalty, -2.0..=2.0)?
                .unwrap_or(0.0),
            logit_bias,
            seed: seed.ok_or_else(|| {
                ApiError::invalid("seed", "`seed` must be an integer of at most 64 bits.")
            })?,
        })
    }

    /// For the `nth` of a prompt's choices.
    pub fn resolve(
        &self,
        defaults: &SamplingDefaults,
        vocab_size: u32,
        nth: u32,
    ) -> Result<Sampling, ApiError> {
        let is_known = self.logit_bias.keys().all(|token| *token < vocab_size);
        require(is_known, "logit_bias", || {
            format!("names a token outside the model's vocabulary of {vocab_size}")
        })?;
        Ok(Sampling {
            temperature: self.temperature.or(defaults.temperature).unwrap_or(1.0),
            top_p: self.top_p.or(defaults.top_p).unwrap_or(1.0),
            top_k: self
                .top_k
                .or(defaults.top_k)
                .unwrap_or(0)
                .try_into()
                .unwrap_or(0),
            min_p: self.min_p.or(defaults.min_p).unwrap_or(0.0),
            repetition_penalty: self
                .repetition_penalty
                .or(defaults.repetition_penalty)
                .unwrap_or(1.0),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            logit_bias: self.logit_bias.clone(),
            seed: self.seed.wrapping_add(nth.into()),
        })
    }
}

fn within(
    field: &str,
    value: Option<f32>,
    range: RangeInclusive<f32>,
) -> Result<Option<f32>, ApiError> {
    let rule = || {
        format!(
            "must be from {} to {}, not {}",
            range.start(),
            range.end(),
            value.unwrap_or_default()
        )
    };
    require(
        value.is_none_or(|value| range.contains(&value)),
        field,
        rule,
    )
    .map(|()| value)
}
