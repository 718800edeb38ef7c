//! Which keys may change when a run is resumed.

use super::Config;

/// These leave the weights as they would have been. `data.train` is compared by its content.
const FREE: [&str; 9] = [
    "output",
    "data.train",
    "data.eval",
    "train.steps",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.export",
    "eval.stages",
    "eval.limit",
];
/// These change only the rounding, and a run that ran out of memory needs them.
const ROUNDING: [&str; 3] = ["model.device", "rollout.cache_tokens", "train.micro_batch_tokens"];

/// Keys that differ from a stored config, each with both values.
#[derive(Default)]
pub struct Changes {
    pub altering: Vec<String>,
    pub rounding: Vec<String>,
}

impl Config {
    pub(crate) fn changes_since(&self, stored: &Config) -> Changes {
        let mut changes = Changes::default();
        for ((key, now), (_, before)) in self.flatten().into_iter().zip(stored.flatten()) {
            if now != before && !FREE.contains(&key.as_str()) {
                let list = if ROUNDING.contains(&key.as_str()) {
                    &mut changes.rounding
                } else {
                    &mut changes.altering
                };
                list.push(format!("`{key}` was {before} and is now {now}"));
            }
        }
        changes
    }
}
