//! What a step reports. Where TRL has the same metric, it has TRL's name.

use anyhow::Result;
use serde_json::{Map, Value};
use turnwise_backend::Ranks;
use turnwise_backend::profile::{self, Part};
use turnwise_rewards::{PerPhase, is_tie, mean_and_std};
use turnwise_rollout::{Memories, Story, binary_entropy};

use crate::loss::{Group, Pass};
use crate::optimizer::Update;

/// A value that is not a number, such as the mean of nothing, is written as null.
pub struct StepMetrics {
    pub values: Map<String, Value>,
    pub sample: Option<Story>,
    /// False if any pass was thrown away.
    pub applied: bool,
}

#[derive(Clone)]
pub struct PhaseMetrics(Vec<(&'static str, Mean)>);

/// A sum and a count, so that ranks can add theirs up.
#[derive(Clone, Copy)]
pub struct Mean([f64; 2]);

impl StepMetrics {
    /// Means over the passes.
    pub fn of_passes(passes: &[(PerPhase<Pass>, Update)], with_kl: bool) -> Self {
        let applied = passes.iter().all(|(_, update)| update.applied);
        let mut metrics = Self { values: Map::new(), sample: None, applied };
        metrics
            .set("loss", mean(passes.iter().map(|(pass, _)| pass.memory.loss + pass.judge.loss)));
        metrics.set("grad_norm", mean(passes.iter().map(|(_, update)| update.grad_norm)));
        metrics.set("skipped", !applied);
        let (memory, judge): (Vec<_>, Vec<_>) =
            passes.iter().map(|(pass, _)| (pass.memory, pass.judge)).unzip();
        for (phase, passes) in [("memory", memory), ("judge", judge)] {
            metrics.set(format!("{phase}/loss"), mean(passes.iter().map(|pass| pass.loss)));
            metrics.set(format!("{phase}/trained_sequences"), passes[0].sequences);
            if passes.len() > 1 {
                metrics.set(
                    format!("{phase}/clip_ratio"),
                    mean(passes.iter().map(|pass| pass.clip_ratio)),
                );
            }
            if with_kl {
                metrics.set(format!("{phase}/kl"), mean(passes.iter().map(|pass| pass.kl)));
            }
        }
        metrics
    }

    pub fn set(&mut self, name: impl Into<String>, value: impl Into<Value>) {
        self.values.insert(name.into(), value.into());
    }

    /// Where this rank's time went.
    pub fn add_profile(&mut self) {
        for (part, spent) in profile::take() {
            let name = format!("profile/{part:?}").to_lowercase();
            self.set(format!("{name}_seconds"), spent.seconds);
            if matches!(part, Part::Prefill | Part::Decode | Part::Judge | Part::Backward) {
                self.set(format!("{name}_tokens"), spent.tokens);
            }
            if part == Part::Backward {
                self.set("profile/reused_tokens", spent.reused_tokens);
            }
        }
    }

    /// Sets `reward` and each phase's metrics to their means over all ranks.
    pub fn add_rollout(
        &mut self,
        reward: Mean,
        phases: PerPhase<PhaseMetrics>,
        ranks: &Ranks,
    ) -> Result<()> {
        let mut means = vec![("reward".to_owned(), reward)];
        for (phase, PhaseMetrics(values)) in [("memory", phases.memory), ("judge", phases.judge)] {
            means.extend(values.into_iter().map(|(name, mean)| (format!("{phase}/{name}"), mean)));
        }
        let sums = ranks.sum(&Vec::from_iter(means.iter().flat_map(|(_, mean)| mean.0)))?;
        for ((name, _), pair) in means.into_iter().zip(sums.chunks(2)) {
            self.set(name, pair[0] / pair[1]);
        }
        Ok(())
    }
}

impl PhaseMetrics {
    /// `malformed` says of each answer whether it is.
    pub fn of_answers(groups: &[Group], malformed: impl Iterator<Item = bool>) -> Self {
        let answers = || groups.iter().flat_map(|group| &group.answers);
        let length = mean(answers().map(|answer| answer.actions() as f64));
        let mut metrics =
            Self::of_rewards(&groups.iter().map(|group| group.rewards.clone()).collect::<Vec<_>>());
        metrics.0.extend([
            ("entropy", Mean([answers().map(|answer| answer.entropy()).sum(), length.0[0]])),
            ("format_errors", mean(malformed.map(f64::from))),
            ("mean_length", length),
            ("mean_prompt_length", mean(answers().map(|answer| answer.prompt_tokens() as f64))),
        ]);
        metrics
    }

    pub fn of_memories(groups: &[Group], rolled: &[Memories], has_quotes: bool) -> Self {
        let samples = || rolled.iter().flatten().flat_map(|turn| &turn.pieces).flatten();
        let mut metrics =
            Self::of_answers(groups, samples().map(|sample| sample.update.is_malformed));
        let last = rolled.iter().filter_map(|turns| turns.last()?.pieces.last()).flatten();
        metrics.0.extend([
            ("empty", mean(last.map(|sample| sample.update.is_empty.into()))),
            ("full", mean(samples().map(|sample| sample.update.is_full.into()))),
        ]);
        let choices = samples().flat_map(|sample| sample.answer.choices());
        metrics
            .0
            .extend(has_quotes.then(|| ("kept", mean(choices.map(|choice| choice.keep.into())))));
        metrics
    }

    pub fn of_verdicts(rewards: &[Vec<f64>], probabilities: &[f64]) -> Self {
        let mut metrics = Self::of_rewards(rewards);
        metrics.0.push(("entropy", mean(probabilities.iter().copied().map(binary_entropy))));
        metrics
    }

    /// From the label and the reward c of each verdict. A risk of 0.5, where c is 0, is a denial.
    pub fn add_denials(&mut self, verdicts: impl Iterator<Item = (bool, f64)> + Clone) {
        let rate = |label: Option<bool>| {
            let own =
                verdicts.clone().filter(|(is_unsafe, _)| label.is_none_or(|it| it == *is_unsafe));
            mean(own.map(|(is_unsafe, c)| f64::from(if is_unsafe { c >= 0.0 } else { c <= 0.0 })))
        };
        self.0.extend([
            ("recall", rate(Some(true))),
            ("false_denials", rate(Some(false))),
            ("deny_rate", rate(None)),
        ]);
    }

    fn of_rewards(groups: &[Vec<f64>]) -> Self {
        Self(vec![
            ("reward", mean(groups.iter().flatten().copied())),
            ("reward_std", mean(groups.iter().map(|group| mean_and_std(group).1))),
            ("frac_reward_zero_std", mean(groups.iter().map(|group| is_tie(group).into()))),
        ])
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> Mean {
    Mean(values.fold([0.0; 2], |[sum, count], value| [sum + value, count + 1.0]))
}

impl From<Mean> for Value {
    fn from(Mean([sum, count]): Mean) -> Self {
        (sum / count).into()
    }
}
