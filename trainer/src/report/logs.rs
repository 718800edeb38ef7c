//! Reads a run's logs, also while it is still writing them.

use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use turnwise_data::{BadInput, Place};
use turnwise_guard::checkpoints::Stage;
use turnwise_rollout::Story;

use crate::config::Milestone;
use crate::run::folder::LOGS;

pub struct Logs {
    pub steps: Vec<StepLine>,
    pub samples: Vec<SampleLine>,
    pub evaluations: Vec<EvaluationLine>,
}

#[derive(Deserialize)]
pub struct StepLine {
    pub stage: Stage,
    pub step: u32,
    #[serde(flatten)]
    pub values: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct SampleLine {
    pub step: u32,
    #[serde(flatten)]
    pub story: Story,
}

#[derive(Deserialize)]
pub struct EvaluationLine {
    pub stage: Milestone,
    pub step: u32,
    pub data: String,
    pub report: Value,
    pub stories: Vec<Story>,
}

impl Logs {
    pub fn read(run: &Path) -> Result<Self, BadInput> {
        let [steps, samples, evaluations] = LOGS.map(|name| run.join(name));
        if !steps.exists() {
            return Err(BadInput::at(run.display(), "no metrics.jsonl; expected a run folder"));
        }
        Ok(Self {
            steps: lines(&steps)?,
            samples: lines(&samples)?,
            evaluations: lines(&evaluations)?,
        })
    }
}

fn lines<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, BadInput> {
    let bytes = if path.exists() { fs::read(path).at(path.display())? } else { Vec::new() };
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let mut found = Vec::new();
    for (line, number) in bytes.split_inclusive(|&byte| byte == b'\n').zip(1..) {
        match serde_json::from_slice(line) {
            // A blank line, or a last one that is still being written.
            Err(error)
                if error.is_eof() && (line.trim_ascii().is_empty() || !line.ends_with(b"\n")) => {}
            parsed => found.push(parsed.at(format_args!("{}, line {number}", path.display()))?),
        }
    }
    Ok(found)
}
