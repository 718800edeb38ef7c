//! Strict TOML, with overrides, and errors that name the key and the nearest right one.

use serde::de::DeserializeOwned;
use toml::Value;
use turnwise_data::BadInput;

/// Each override is `dotted.key=value`. A number in the key picks an entry of a list.
pub fn parse<T: DeserializeOwned>(
    text: &str,
    file: &str,
    overrides: &[String],
) -> Result<T, BadInput> {
    let at_line = |error: toml::de::Error| {
        let before = text.bytes().take(error.span().unwrap_or_default().start);
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        BadInput::at(format!("{file}, line {line}"), with_suggestion(error.message()))
    };
    // The file must stand on its own, which also gives its mistakes a line.
    let whole = toml::from_str(text).map_err(at_line)?;
    let mut value = Value::Table(text.parse().map_err(at_line)?);
    overrides.iter().try_fold(whole, |_, assignment| {
        let wrong = |problem: String| BadInput::at(format!("--set {assignment}"), problem);
        apply(&mut value, assignment).map_err(wrong)?;
        T::deserialize(value.clone()).map_err(|error| wrong(with_suggestion(error.message())))
    })
}

fn apply(root: &mut Value, assignment: &str) -> Result<(), String> {
    let (key, text) = assignment.split_once('=').ok_or("expected KEY=VALUE")?;
    let mut place = root;
    for part in key.trim().split('.') {
        place = match place {
            Value::Table(table) => table.entry(part).or_insert(toml::Table::new().into()),
            Value::Array(items) => {
                let expected = format!("`{part}`: expected a number below {}", items.len());
                part.parse().ok().and_then(|index: usize| items.get_mut(index)).ok_or(expected)?
            }
            _ => return Err(format!("what comes before `{part}` is no table")),
        };
    }
    let text = text.trim();
    *place = match (text.parse(), text.strip_prefix('[').and_then(|text| text.strip_suffix(']'))) {
        (Ok(value), _) => value,
        // The shell has eaten the quotes of ["a", "b"].
        (_, Some(items)) => Value::Array(items.split(',').map(|item| item.trim().into()).collect()),
        _ => text.into(),
    };
    Ok(())
}

/// serde lists every name that it knows. The nearest one says more.
fn with_suggestion(message: &str) -> String {
    let names: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
    let Some((wrong, known)) = names.split_first().filter(|_| message.starts_with("unknown field"))
    else {
        return message.into();
    };
    let nearest = known.iter().min_by_key(|name| strsim::damerau_levenshtein(wrong, name));
    format!("unknown key `{wrong}`; did you mean `{}`?", nearest.unwrap_or(&""))
}
