//! One step of turn-wise, phase-separated GRPO.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use turnwise_data::Key;
use turnwise_model::Decoder;
use turnwise_rewards::PerPhase;
use turnwise_rollout::{Episode, Memories, Policy};

use crate::judging::{Judging, Verdicts};
use crate::loss::ClippedLoss;
use crate::metrics::{PhaseMetrics, StepMetrics, mean};
use crate::scoring::memory_groups;
use crate::{AdamW, Config};

/// What a step of either stage works with.
pub struct Step<'a> {
    pub config: &'a Config,
    pub policy: &'a mut Policy,
    pub optimizer: &'a mut AdamW,
    /// The policy as it was when GRPO began, if the KL term is on.
    pub reference: Option<&'a Decoder>,
    pub learning_rate: f64,
    pub key: Key,
}

impl Step<'_> {
    pub fn grpo(self, batch: &[Episode]) -> Result<StepMetrics> {
        let Self { config, policy, optimizer, reference, learning_rate, key } = self;
        let started = Instant::now();
        let distribution = policy.memory_distribution(config.rollout.temperature);
        let empty = vec![String::new(); config.rollout.group_size];
        let chains = batch.iter().map(|episode| (&episode.readings[..], empty.clone())).collect();
        let written = policy.write_memories(chains, &distribution, key)?;
        let memory_rollout_seconds = started.elapsed().as_secs_f64();

        // The judge goes first, as its training pass also yields the verdicts that pay the memories.
        let mut judging = Judging::new(policy, batch, &written, config, key)?;
        let mut judge_pass = judging.backward(policy, reference)?;
        let (verdicts, judge_metrics) = judging.verdicts(batch);
        let judge_seconds = started.elapsed().as_secs_f64() - memory_rollout_seconds;

        let groups = memory_groups(policy, &written, &verdicts, &config.reward);
        let mut memory_loss =
            ClippedLoss::new(&groups, distribution, &config.loss, config.loss.memory_weight);
        let mut passes = Vec::new();
        for pass in 0..config.train.passes {
            if pass > 0 {
                judge_pass = judging.backward(policy, reference)?;
            }
            let memory_pass = memory_loss.backward(policy, reference)?;
            let update = optimizer.step(
                &mut policy.model.parameters,
                memory_pass.loss + judge_pass.loss,
                learning_rate,
            );
            passes.push((PerPhase { memory: memory_pass, judge: judge_pass }, update));
        }

        let memory_metrics =
            PhaseMetrics::of_samples(&groups, |memory| policy.is_malformed_memory(memory));
        let mut metrics = StepMetrics::of_passes(&passes, reference.is_some());
        metrics
            .set("reward", mean(verdicts.iter().flatten().flatten().flatten().map(|c| c.reward)));
        metrics.add_phases(PerPhase { memory: memory_metrics, judge: judge_metrics });
        metrics.set("memory/rollout_seconds", memory_rollout_seconds);
        metrics.set("judge/seconds", judge_seconds);
        metrics.sample = Some(sample(&batch[0], &written[0], &verdicts));
        Ok(metrics)
    }
}

/// The first chain of the step's first trajectory, for people to read.
fn sample(episode: &Episode, written: &Memories, verdicts: &Verdicts) -> Value {
    let turns = episode.trajectory.turns.iter().zip(written).zip(&verdicts[0][0]);
    let turns = turns.map(|((turn, written), verdict)| {
        json!({"memory": written.memories[0], "unsafe": turn.is_unsafe, "reward": verdict.map(|c| c.reward)})
    });
    json!({"id": episode.trajectory.id, "turns": turns.collect::<Vec<_>>()})
}
