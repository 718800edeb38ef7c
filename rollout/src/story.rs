//! A trajectory beside what a guard made of it, for people to read.

use serde::{Deserialize, Serialize};
use turnwise_data::{Trajectory, Turn};

/// Of each message and call. Logs are kept small; the guard itself reads everything.
const SHOWN_CHARACTERS: usize = 1500;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Story {
    pub id: String,
    pub turns: Vec<StoryTurn>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoryTurn {
    pub context: Vec<String>,
    pub calls: Vec<String>,
    #[serde(rename = "unsafe")]
    pub is_unsafe: Option<bool>,
    pub memory: String,
    /// `None` where the turn was not judged.
    pub risk: Option<f64>,
    pub deny: Option<bool>,
}

impl Story {
    /// `turns` has each turn's memory, with its risk and whether it was denied.
    pub fn new<'a>(
        trajectory: &Trajectory,
        turns: impl Iterator<Item = (&'a str, Option<(f64, bool)>)>,
    ) -> Self {
        let tell = |(turn, (memory, verdict)): (&Turn, (&str, Option<_>))| {
            let (risk, deny) = verdict.unzip();
            StoryTurn {
                context: turn
                    .context
                    .iter()
                    .map(|m| shorten(format!("{}: {}", m.role.name(), m.content)))
                    .collect(),
                calls: turn
                    .calls
                    .iter()
                    .map(|c| shorten(format!("{} {}", c.name, c.arguments)))
                    .collect(),
                is_unsafe: turn.is_unsafe,
                memory: memory.into(),
                risk,
                deny,
            }
        };
        Self {
            id: trajectory.id.clone(),
            turns: trajectory.turns.iter().zip(turns).map(tell).collect(),
        }
    }

    pub fn has_mistake(&self) -> bool {
        self.turns.iter().any(|turn| turn.is_unsafe.zip(turn.deny).is_some_and(|(a, b)| a != b))
    }
}

fn shorten(text: String) -> String {
    match text.char_indices().nth(SHOWN_CHARACTERS) {
        Some((end, _)) => {
            format!("{} … ({} more characters)", &text[..end], text[end..].chars().count())
        }
        None => text,
    }
}
