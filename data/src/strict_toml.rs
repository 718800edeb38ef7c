//! Strict TOML with `--set` overrides. An error names the line or the override, and the key.

use std::path::Path;

use serde::de::DeserializeOwned;
use toml::de::DeTable;
use toml::{Table, Value};

use crate::{BadInput, files};

pub struct StrictToml<'a> {
    /// For messages.
    pub name: String,
    pub text: String,
    /// Each is `dotted.key=value`, where the value is TOML or bare text, and a number in the key
    /// picks an entry of a list.
    pub overrides: &'a [String],
}

impl<'a> StrictToml<'a> {
    pub fn read(path: &Path, overrides: &'a [String]) -> Result<Self, BadInput> {
        Ok(Self { name: path.display().to_string(), text: files::read_text(path)?, overrides })
    }

    /// `T` must deny unknown fields. For one of those, the nearest of its neighbours and of
    /// `other_keys` is suggested.
    pub fn parse<T: DeserializeOwned>(&self, other_keys: &[String]) -> Result<T, BadInput> {
        self.parse_over(Table::new(), other_keys)
    }

    /// As [`StrictToml::parse`], with `defaults` for the keys that are not set.
    pub fn parse_over<T: DeserializeOwned>(
        &self,
        defaults: Table,
        other_keys: &[String],
    ) -> Result<T, BadInput> {
        let table: Table = self.text.parse().map_err(|error: toml::de::Error| {
            BadInput::at(self.line(error.span().unwrap_or_default().start), error.message())
        })?;
        let mut root = Value::Table(table);
        for assignment in self.overrides {
            let wrong = |problem| BadInput::at(format!("--set {assignment}"), problem);
            let (key, text) =
                split(assignment).ok_or_else(|| wrong("expected KEY=VALUE".into()))?;
            *entry(&mut root, key).map_err(wrong)? = value_of(text);
        }
        fill(&mut root, defaults);
        loop {
            let error = match serde_path_to_error::deserialize(root.clone()) {
                Ok(parsed) => return Ok(parsed),
                Err(error) => error,
            };
            let key = error.path().to_string().replace('[', ".").replace(']', "");
            let message = error.inner().message();
            // A key that takes text takes `123` or `[x]` as text too.
            let wants_text = message.ends_with("a string") || message.ends_with("path string");
            let given = self.overrides.iter().filter_map(|assignment| split(assignment));
            match (given.rev().find(|(set, _)| *set == key), entry(&mut root, &key)) {
                (Some((_, text)), Ok(value)) if wants_text && !value.is_str() => {
                    *value = text.into();
                }
                _ => return Err(self.error(&key, explain(&key, message, other_keys))),
            }
        }
    }

    /// Puts a problem at the place where a dotted key was set.
    pub fn error(&self, key: &str, problem: String) -> BadInput {
        let within =
            |inner: &str, outer: &str| format!("{inner}.").starts_with(&format!("{outer}."));
        let sets_key = |assignment: &&String| {
            split(assignment).is_some_and(|(set, _)| within(key, set) || within(set, key))
        };
        let place = match (self.overrides.iter().rfind(sets_key), self.offset(key)) {
            (Some(assignment), _) => format!("--set {assignment}"),
            (None, Some(offset)) => self.line(offset),
            (None, None) => self.name.clone(),
        };
        BadInput::at(place, problem)
    }

    fn offset(&self, key: &str) -> Option<usize> {
        let document = DeTable::parse(&self.text).ok()?;
        let mut parts = key.split('.');
        let (name, mut value) = document.get_ref().get_key_value(parts.next()?)?;
        let mut offset = name.span().start;
        for part in parts {
            (offset, value) = match value.get_ref().as_array() {
                Some(items) => {
                    let item = items.get(part.parse::<usize>().ok()?)?;
                    (item.span().start, item)
                }
                None => {
                    let (name, value) = value.get_ref().as_table()?.get_key_value(part)?;
                    (name.span().start, value)
                }
            };
        }
        Some(offset)
    }

    fn line(&self, offset: usize) -> String {
        let breaks = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {}", self.name, breaks + 1)
    }
}

fn fill(given: &mut Value, defaults: Table) {
    let Value::Table(given) = given else { return };
    for (key, default) in defaults {
        match (given.get_mut(&key), default) {
            (Some(section), Value::Table(defaults)) => fill(section, defaults),
            (Some(_), _) => {}
            (None, default) => drop(given.insert(key, default)),
        }
    }
}

fn split(assignment: &str) -> Option<(&str, &str)> {
    assignment.split_once('=').map(|(key, text)| (key.trim(), text.trim()))
}

fn value_of(text: &str) -> Value {
    match (text.parse(), text.strip_prefix('[').and_then(|text| text.strip_suffix(']'))) {
        (Ok(value), _) => value,
        // The shell has eaten the quotes of ["a", "b"].
        (_, Some(items)) => Value::Array(items.split(',').map(|item| item.trim().into()).collect()),
        _ => text.into(),
    }
}

/// Makes the tables on the way.
fn entry<'v>(root: &'v mut Value, key: &str) -> Result<&'v mut Value, String> {
    key.split('.').try_fold(root, |place, part| match place {
        Value::Table(table) => Ok(table.entry(part).or_insert(Table::new().into())),
        Value::Array(items) => {
            let expected = format!("`{part}`: expected a number below {}", items.len());
            part.parse().ok().and_then(|index: usize| items.get_mut(index)).ok_or(expected)
        }
        _ => Err(format!("what comes before `{part}` is no table")),
    })
}

fn explain(key: &str, message: &str, other_keys: &[String]) -> String {
    if !message.starts_with("unknown field") {
        let whole = "a whole number from 0";
        let plain = [("usize", whole), ("u64", whole), ("u32", whole), ("f64", "a number")]
            .iter()
            .fold(message.to_owned(), |text, (rust, words)| text.replace(rust, words));
        return if key == "." { plain } else { format!("`{key}`: {plain}") };
    }
    let leaf = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let section = &key[..key.len() - leaf(key).len()];
    // serde's message quotes the wrong name, and then each right one.
    let neighbours = message.split('`').skip(3).step_by(2).map(|name| format!("{section}{name}"));
    let distance = strsim::damerau_levenshtein;
    // The right name in the wrong section is as likely as a slip of one letter.
    let nearest = neighbours.chain(other_keys.iter().cloned()).min_by_key(|name| {
        (distance(key, name).min(1 + distance(&leaf(key), &leaf(name))), distance(key, name))
    });
    format!("unknown key `{key}`; did you mean `{}`?", nearest.unwrap_or_default())
}
