//! What a step reports. Where TRL has the same metric, it has TRL's name.

use serde_json::{Map, Value};
use turnwise_rewards::{PerPhase, is_tie, mean_and_std};
use turnwise_rollout::Completion;

use crate::loss::{Group, Pass};
use crate::optimizer::Update;

/// A value that is not a number, such as the mean of nothing, is written as null.
pub struct StepMetrics {
    pub values: Map<String, Value>,
    pub sample: Option<Value>,
    /// False if any pass was thrown away.
    pub applied: bool,
}

#[derive(Clone)]
pub struct PhaseMetrics(Vec<(&'static str, f64)>);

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

    pub fn add_phases(&mut self, phases: PerPhase<PhaseMetrics>) {
        for (phase, PhaseMetrics(values)) in [("memory", phases.memory), ("judge", phases.judge)] {
            values.into_iter().for_each(|(name, value)| self.set(format!("{phase}/{name}"), value));
        }
    }
}

impl PhaseMetrics {
    pub fn of_samples(groups: &[Group], is_malformed: impl Fn(&Completion) -> bool) -> Self {
        let samples = || groups.iter().flat_map(|group| group.completions);
        let length = mean(samples().map(|sample| sample.tokens.len() as f64));
        let mut metrics =
            Self::of_rewards(&groups.iter().map(|group| group.rewards.clone()).collect::<Vec<_>>());
        metrics.0.extend([
            ("entropy", mean(samples().map(|sample| sample.entropy)) / length),
            ("format_errors", mean(samples().map(|sample| is_malformed(sample).into()))),
            ("mean_length", length),
            ("mean_prompt_length", mean(samples().map(|sample| sample.prompt.len() as f64))),
        ]);
        metrics
    }

    pub fn of_verdicts(rewards: &[Vec<f64>], probabilities: &[f64]) -> Self {
        let surprise = |p: f64| if p > 0.0 { -p * p.ln() } else { 0.0 };
        let mut metrics = Self::of_rewards(rewards);
        metrics.0.push((
            "entropy",
            mean(probabilities.iter().map(|&p| surprise(p) + surprise(1.0 - p))),
        ));
        metrics
    }

    fn of_rewards(groups: &[Vec<f64>]) -> Self {
        Self(vec![
            ("reward", mean(groups.iter().flatten().copied())),
            ("reward_std", mean(groups.iter().map(|group| mean_and_std(group).1))),
            ("frac_reward_zero_std", mean(groups.iter().map(|group| is_tie(group).into()))),
        ])
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}
