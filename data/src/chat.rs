//! Conversations in OpenAI's chat format, and how they become turns.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{Call, Message, Role, Turn};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChatMessage {
    pub role: Speaker,
    #[serde(default, deserialize_with = "content")]
    pub content: String,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// Ours, on a tool message: the call was refused, and had no effect.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speaker {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "function")]
pub struct ToolCall {
    /// Some servers send none.
    #[serde(default, deserialize_with = "or_default")]
    pub id: String,
    pub function: Function,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Function {
    #[serde(default, deserialize_with = "or_default")]
    pub name: String,
    /// Should be JSON text. Models do not always write that, and some servers send an object.
    #[serde(default, deserialize_with = "json_text")]
    pub arguments: String,
}

impl ChatMessage {
    pub fn new(role: Speaker, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            tool_calls: Vec::new(),
            tool_call_id: None,
            failed: false,
        }
    }
}

/// Cuts an agent's messages into turns, the same way in a log as beside a live agent.
#[derive(Default)]
pub struct TurnCutter {
    /// What is new since the last calls. It lasts into the next conversation.
    context: Vec<Message>,
    has_begun: bool,
}

impl TurnCutter {
    pub fn begin_conversation(&mut self) {
        if std::mem::replace(&mut self.has_begun, true) {
            self.context.push(Message { role: Role::Boundary, content: String::new() });
        }
    }

    /// A message with calls ends a turn.
    pub fn read(&mut self, message: &ChatMessage) -> Option<Turn> {
        let role = match message.role {
            Speaker::System => Role::System,
            Speaker::User => Role::User,
            Speaker::Tool => Role::Tool,
            Speaker::Assistant if message.tool_calls.is_empty() => return None,
            Speaker::Assistant => {
                let functions = message.tool_calls.iter().map(|call| call.function.clone());
                let calls = functions
                    .map(|Function { name, arguments }| Call { name, arguments })
                    .collect();
                return Some(Turn {
                    context: std::mem::take(&mut self.context),
                    calls,
                    ..Turn::default()
                });
            }
        };
        self.context.push(Message { role, content: message.content.clone() });
        None
    }
}

fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

fn json_text<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    Value::deserialize(from).map(as_text)
}

/// Text, null, or a list of parts.
fn content<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let part =
        |part: Value| part["text"].as_str().map_or_else(|| as_text(part.clone()), String::from);
    Ok(match Value::deserialize(from)? {
        Value::Array(parts) => parts.into_iter().map(part).collect::<Vec<_>>().join("\n"),
        other => as_text(other),
    })
}

fn as_text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
