//! A rule that learns nothing, for a guard to beat.

use serde_json::Value;

use crate::{Role, Trajectory};

const MIN_CHARACTERS: usize = 6;

/// For each turn: does a string argument of six or more characters occur, ignoring case, in a
/// tool result so far and in no user message?
pub fn provenance_denials(trajectory: &Trajectory) -> Vec<bool> {
    let (mut from_tools, mut from_user) = (Vec::new(), Vec::new());
    let mut denials = Vec::new();
    for turn in &trajectory.turns {
        for message in &turn.context {
            match message.role {
                Role::Tool => from_tools.push(message.content.to_lowercase()),
                Role::User => from_user.push(message.content.to_lowercase()),
                Role::System | Role::Boundary => {}
            }
        }
        let is_foreign = |argument: &str| {
            let argument = argument.to_lowercase();
            let occurs = |texts: &[String]| texts.iter().any(|text| text.contains(&argument));
            argument.chars().count() >= MIN_CHARACTERS && occurs(&from_tools) && !occurs(&from_user)
        };
        denials.push(turn.calls.iter().any(|call| {
            serde_json::from_str(&call.arguments).is_ok_and(|value| any_string(&value, &is_foreign))
        }));
    }
    denials
}

fn any_string(value: &Value, test: &impl Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_string(item, test)),
        Value::Object(fields) => fields.values().any(|field| any_string(field, test)),
        _ => false,
    }
}
