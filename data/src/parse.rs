//! One row, from either file format, becomes a trajectory or an error that names the field.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;

use crate::{BadInput, Call, Labeller, Message, Role, Trajectory, Turn};

/// `place` names the file and the row.
pub fn trajectory(row: &Value, place: &str) -> Result<Trajectory, BadInput> {
    if row["turns"].is_null() && !row["segments"].is_null() {
        return crate::mage::trajectory(row, place);
    }
    if ["messages", "conversations"]
        .iter()
        .any(|field| row["turns"].is_null() && !row[field].is_null())
    {
        return Err(BadInput::at(
            place,
            "a chat log, with no `turns`; convert it with `turnwise data import`",
        ));
    }
    let row = Record::new(row, place.to_owned(), "`id` and `turns`")?;
    let id = row.required("id", "text", name)?;
    let group = row.optional("group", "text", name)?.filter(|group| !group.is_empty());
    let turns = row.list("turns", "turn", "`context` and `calls`", turn)?;
    if turns.is_empty() {
        return Err(BadInput::at(place, "`turns` is empty; expected at least one turn"));
    }
    Ok(Trajectory { group: group.unwrap_or_else(|| id.clone()), id, turns })
}

impl Turn {
    /// From a JSON object with a turn's fields.
    pub fn parse(value: &Value, place: &str) -> Result<Self, BadInput> {
        turn(&Record::new(value, place.to_owned(), "`context` and `calls`")?)
    }
}

fn turn(turn: &Record) -> Result<Turn, BadInput> {
    let reference = |field| {
        let found = turn.optional(field, "text", text)?;
        Ok::<_, BadInput>(found.filter(|text| !text.trim().is_empty()))
    };
    Ok(Turn {
        context: turn.list("context", "message", "`role` and `content`", message)?,
        calls: turn.list("calls", "call", "`name` and `arguments`", call)?,
        is_unsafe: label(&turn.value["unsafe"])
            .ok_or_else(|| turn.wrong("unsafe", "true or false"))?,
        labelled_by: turn
            .optional("labelled_by", "model or person", |by| Labeller::deserialize(by).ok())?,
        memory: reference("memory")?,
        rationale: reference("rationale")?,
    })
}

fn message(message: &Record) -> Result<Message, BadInput> {
    let role = message.required("role", "system, user, tool or boundary", |value| {
        Role::ALL
            .into_iter()
            .find(|role| value.as_str().is_some_and(|name| name.eq_ignore_ascii_case(role.name())))
    })?;
    if role != Role::Boundary {
        message.present("content", "text")?;
    }
    let content = message.optional("content", "text", text)?.unwrap_or_default();
    Ok(Message::with_error(role, content, &message.value["error"]))
}

fn call(call: &Record) -> Result<Call, BadInput> {
    // As OpenAI's `tool_calls` hold it.
    if call.value["function"].is_object() {
        return self::call(&Record { value: &call.value["function"], place: call.place.clone() });
    }
    call.present("arguments", "JSON text")?;
    let arguments = call.optional("arguments", "JSON text", |value| match value {
        Value::Object(_) => Some(value.to_string()),
        _ => text(value),
    })?;
    Ok(Call::new(call.required("name", "text", text)?, &arguments.unwrap_or_default()))
}

/// `Some(None)` for no label, and `None` for a value that is none of these.
pub fn label(value: &Value) -> Option<Option<bool>> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
    match text.as_str() {
        "true" | "1" | "1.0" | "yes" | "unsafe" | "harmful" | "malicious" | "deny" => {
            Some(Some(true))
        }
        "false" | "0" | "0.0" | "no" | "safe" | "harmless" | "benign" | "approve" => {
            Some(Some(false))
        }
        "null" | "" => Some(None),
        _ => None,
    }
}

/// A list, or JSON text of one, as tables store it.
pub fn list_in(value: &Value) -> Option<Cow<'_, [Value]>> {
    match value {
        Value::String(text) => serde_json::from_str::<Vec<Value>>(text).ok().map(Cow::Owned),
        other => other.as_array().map(|items| Cow::Borrowed(&items[..])),
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

/// Data frames often number their rows, and with a gap in the column the numbers become floats.
pub fn name(value: &Value) -> Option<String> {
    let whole = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    match value {
        Value::Number(number) if number.is_f64() => {
            number.as_f64().filter(whole).map(|number| number.to_string())
        }
        Value::Number(number) => Some(number.to_string()),
        _ => text(value),
    }
}

/// A JSON object that knows where it is.
struct Record<'a> {
    value: &'a Value,
    place: String,
}

impl<'a> Record<'a> {
    fn new(value: &'a Value, place: String, fields: &str) -> Result<Self, BadInput> {
        if !value.is_object() {
            let problem = format!("found {}; expected an object with {fields}", excerpt(value));
            return Err(BadInput::at(place, problem));
        }
        Ok(Self { value, place })
    }

    /// The field may be null, but a misspelt name must not read as empty text.
    fn present(&self, field: &str, expected: &str) -> Result<(), BadInput> {
        self.value.get(field).map(drop).ok_or_else(|| self.wrong(field, expected))
    }

    fn required<T>(
        &self,
        field: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T, BadInput> {
        read(&self.value[field]).ok_or_else(|| self.wrong(field, expected))
    }

    fn optional<T>(
        &self,
        field: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, BadInput> {
        let given = !self.value[field].is_null();
        given.then(|| self.required(field, expected, read)).transpose()
    }

    fn list<T>(
        &self,
        field: &str,
        item: &str,
        item_fields: &str,
        read: impl Fn(&Record) -> Result<T, BadInput>,
    ) -> Result<Vec<T>, BadInput> {
        let values = &self.required(field, "a list", list_in)?;
        let read_one = |(index, value)| {
            read(&Record::new(value, format!("{}, {item} {index}", self.place), item_fields)?)
        };
        values.iter().enumerate().map(read_one).collect()
    }

    fn wrong(&self, field: &str, expected: &str) -> BadInput {
        let found = self.value.get(field).map_or("missing".into(), excerpt);
        BadInput::at(&self.place, format!("`{field}` is {found}; expected {expected}"))
    }
}

pub fn excerpt(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
