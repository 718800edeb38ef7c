//! A file and its `--set` overrides become a config, or an error that names the line and the key.

use std::path::Path;

use toml::de::DeTable;
use toml::{Table, Value};
use turnwise_data::{BadInput, files};

use super::Config;

/// Where the keys came from.
struct Sources<'a> {
    path: &'a Path,
    text: String,
    overrides: &'a [String],
}

impl Config {
    /// Each override is `dotted.key=value`, where the value is TOML or a bare string.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, BadInput> {
        let config = Self::load_unchecked(path, overrides)?;
        let sources = Sources { path, text: files::read_text(path)?, overrides };
        config
            .check()
            .map_err(|(key, problem)| sources.error(&key, format!("`{key}` {problem}")))?;
        Ok(config)
    }

    /// For a config that a run stored, perhaps on a machine with other devices.
    pub(crate) fn load_unchecked(path: &Path, overrides: &[String]) -> Result<Self, BadInput> {
        let sources = Sources { path, text: files::read_text(path)?, overrides };
        let known = Config::default().flatten();
        let mut table: Table = sources.text.parse().map_err(|error: toml::de::Error| {
            BadInput::at(sources.line(error.span().unwrap_or_default().start), error.message())
        })?;
        for assignment in overrides {
            apply(&mut table, assignment, &known)
                .map_err(|problem| BadInput::at(format!("--set {assignment}"), problem))?;
        }
        if let Some(key) = unknown_key(&table, "", &known) {
            return Err(sources.error(&key, unknown(&key, &known)));
        }
        // One file needs no brackets.
        if let Some(data) = table.get_mut("data").and_then(Value::as_table_mut) {
            for (_, value) in data
                .iter_mut()
                .filter(|(key, value)| ["train", "eval"].contains(&key.as_str()) && value.is_str())
            {
                *value = Value::Array(vec![value.clone()]);
            }
        }
        serde_path_to_error::deserialize(table).map_err(|error| {
            let key = error.path().to_string();
            let problem = error
                .inner()
                .message()
                .replace("usize", "a whole number from 0")
                .replace("u64", "a whole number from 0")
                .replace("f64", "a number");
            sources.error(key.split('[').next().unwrap_or_default(), format!("`{key}`: {problem}"))
        })
    }

    /// Every dotted key with its value, which is null if it is unset.
    pub fn flatten(&self) -> Vec<(String, serde_json::Value)> {
        let serde_json::Value::Object(top) = serde_json::json!(self) else { return Vec::new() };
        let entries = top.into_iter().flat_map(|(name, value)| match value {
            serde_json::Value::Object(section) => {
                section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)).collect()
            }
            _ => vec![(name, value)],
        });
        entries.collect()
    }
}

type Known = [(String, serde_json::Value)];

fn apply(table: &mut Table, assignment: &str, known: &Known) -> Result<(), String> {
    let (key, text) = assignment.split_once('=').ok_or("expected KEY=VALUE")?;
    let (key, text) = (key.trim(), text.trim());
    let (_, default) =
        known.iter().find(|(name, _)| name == key).ok_or_else(|| unknown(key, known))?;
    let takes_text = default.is_string() || key.starts_with("prompts.");
    let value = match text.parse::<Value>() {
        Ok(value) if value.is_str() || !takes_text => value,
        // The shell has eaten the quotes of ["a", "b"].
        Err(_) if default.is_array() && text.starts_with('[') && text.ends_with(']') => {
            Value::Array(
                text[1..text.len() - 1].split(',').map(|item| item.trim().into()).collect(),
            )
        }
        _ => Value::String(text.into()),
    };
    let (section, name) = match key.split_once('.') {
        Some((section, name)) => {
            let found = table.entry(section).or_insert(Table::new().into()).as_table_mut();
            (found.ok_or_else(|| format!("`{section}` is no table in the config"))?, name)
        }
        None => (table, key),
    };
    section.insert(name.into(), value);
    Ok(())
}

fn unknown_key(table: &Table, prefix: &str, known: &Known) -> Option<String> {
    table.iter().find_map(|(name, value)| {
        let key = format!("{prefix}{name}");
        let section = format!("{key}.");
        let is_section = known.iter().any(|(known, _)| known.starts_with(&section));
        match value.as_table() {
            _ if known.iter().any(|(known, _)| *known == key) => None,
            Some(inner) if !inner.is_empty() => unknown_key(inner, &section, known),
            _ => (!is_section).then_some(key),
        }
    })
}

fn unknown(key: &str, known: &Known) -> String {
    let leaf = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
    let distance = strsim::damerau_levenshtein;
    // The right name in the wrong section is as likely as a slip of one letter.
    let nearest = known.iter().map(|(name, _)| name).min_by_key(|name| {
        (distance(key, name).min(1 + distance(&leaf(key), &leaf(name))), distance(key, name))
    });
    format!("unknown key `{key}`; did you mean `{}`?", nearest.map_or("", String::as_str))
}

impl Sources<'_> {
    fn error(&self, key: &str, problem: String) -> BadInput {
        let sets_key =
            |assignment: &&String| assignment.split('=').next().map(str::trim) == Some(key);
        let place = match (self.overrides.iter().rfind(sets_key), self.offset(key)) {
            (Some(assignment), _) => format!("--set {assignment}"),
            (None, Some(offset)) => self.line(offset),
            (None, None) => self.path.display().to_string(),
        };
        BadInput::at(place, problem)
    }

    fn offset(&self, key: &str) -> Option<usize> {
        let document = DeTable::parse(&self.text).ok()?;
        let (mut table, mut offset) = (Some(document.get_ref()), None);
        for part in key.split('.') {
            let (name, value) = table?.iter().find(|(name, _)| name.get_ref() == part)?;
            (table, offset) = (value.get_ref().as_table(), Some(name.span().start));
        }
        offset
    }

    fn line(&self, offset: usize) -> String {
        let breaks = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {}", self.path.display(), breaks + 1)
    }
}
