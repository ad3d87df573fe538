//! Says where in a YAML file a mistake is, and what may have been meant.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// The line of the field at `path`, such as `items[1].spec.role`, or else of the nearest field above it.
pub fn line_of(text: &str, document: usize, path: &str) -> Option<usize> {
    let steps: Vec<_> = path
        .split(['.', '[', ']'])
        .filter(|step| !step.is_empty())
        .collect();
    (1..=steps.len()).rev().find_map(|length| {
        let (document, found) = (
            serde_yaml::Deserializer::from_str(text).nth(document)?,
            Cell::new(false),
        );
        // The parser tells positions only in errors, so the search ends in one.
        let error = Seek {
            steps: &steps[..length],
            found: &found,
        }
        .deserialize(document)
        .err()?;
        error
            .location()
            .filter(|_| found.get())
            .map(|place| place.line())
    })
}

/// For serde's "unknown field `a`, expected one of `b`, `c`", and the like for variants.
pub fn suggestion(message: &str) -> Option<&str> {
    let mut quoted = message
        .strip_prefix("unknown ")?
        .split('`')
        .skip(1)
        .step_by(2);
    let written = quoted.next()?.to_lowercase();
    let distances = quoted.map(|known| {
        (
            strsim::damerau_levenshtein(&written, &known.to_lowercase()),
            known,
        )
    });
    distances
        .min()
        .filter(|(distance, known)| *distance <= known.len().div_ceil(3))
        .map(|(_, known)| known)
}

#[derive(Clone, Copy)]
struct Seek<'a> {
    steps: &'a [&'a str],
    found: &'a Cell<bool>,
}

/// Says whether a key is the next step.
struct Key<'a>(Seek<'a>);

impl Seek<'_> {
    fn onward(self) -> Self {
        Self {
            steps: &self.steps[1..],
            ..self
        }
    }
}

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(is_next) = map.next_key_seed(Key(self))? {
            if is_next {
                map.next_value_seed(self.onward())?
            } else {
                map.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for _ in 0..self
            .steps
            .first()
            .and_then(|index| index.parse().ok())
            .ok_or(A::Error::custom("no index"))?
        {
            items.next_element::<IgnoredAny>()?;
        }
        items.next_element_seed(self.onward()).map(drop)
    }
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = bool;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<bool, E> {
        self.0.found.set(self.0.steps == [key]);
        if self.0.found.get() {
            Err(E::custom("found"))
        } else {
            Ok(self.0.steps.first() == Some(&key))
        }
    }
}
