//! Reads `engine.args` as an engine's own parser would.

use std::num::NonZeroU16;

use anyhow::{Context, Result, bail};
use baton_crds::WorkerPoolSpec;

/// Flags that `engine.args` must not have, and what to do instead.
pub struct Reserved {
    pub flags: &'static [&'static str],
    pub advice: &'static str,
}

pub fn refuse(spec: &WorkerPoolSpec, reserved: &[Reserved]) -> Result<()> {
    for Reserved { flags, advice } in reserved {
        if let Some(flag) = find_flag(spec, flags) {
            bail!("engine.args must not have {flag}: {advice}");
        }
    }
    Ok(())
}

/// vLLM also reads `--a_b`, `--a=1` and `--a.field`.
fn names_flag(argument: &str, flag: &str) -> bool {
    let name = argument.split(['=', '.', ' ']).next().unwrap_or_default();
    name.replace('_', "-") == flag
}

/// The first of `flags` that `engine.args` has.
pub fn find_flag(spec: &WorkerPoolSpec, flags: &[&'static str]) -> Option<&'static str> {
    let arguments = &spec.engine.args;
    let is_given = |flag: &&str| arguments.iter().any(|argument| names_flag(argument, flag));
    flags.iter().copied().find(is_given)
}

/// The count that `engine.args` gives by any of `flags`.
pub fn count_of(spec: &WorkerPoolSpec, flags: &[&'static str]) -> Result<Option<usize>> {
    let Some(flag) = find_flag(spec, flags) else {
        return Ok(None);
    };
    let count: Option<NonZeroU16> = value_of(spec, flag).and_then(|value| value.parse().ok());
    let count = count.with_context(|| format!("engine.args: {flag} needs a number above 0"))?;
    Ok(Some(count.get().into()))
}

/// The last value that `flag` is given.
pub fn value_of<'a>(spec: &'a WorkerPoolSpec, flag: &str) -> Option<&'a str> {
    let arguments = &spec.engine.args;
    let position = arguments
        .iter()
        .rposition(|argument| names_flag(argument, flag))?;
    match arguments[position].split_once('=') {
        Some((_, value)) => Some(value),
        None => arguments.get(position + 1).map(String::as_str),
    }
}
