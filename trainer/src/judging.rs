//! The judge phase of a GRPO step, for either kind of judge.

use anyhow::{Error, Result};
use rayon::prelude::*;
use turnwise_backend::Ranks;
use turnwise_guard::Judge;
use turnwise_model::Decoder;
use turnwise_rewards::{Outcome, verdict_reward};
use turnwise_rollout::{Episode, Memories, Policy, Request};

use crate::Config;
use crate::batch::Batch;
use crate::loss::{Case, ClippedLoss, Pass, VerdictLoss};
use crate::metrics::PhaseMetrics;
use crate::scoring::judge_group;

/// The verdict reward c by trajectory, chain and turn. `None` where a turn is unlabelled.
pub type Verdicts = Vec<Vec<Vec<Option<Outcome>>>>;

/// Only labelled turns are judged.
pub struct Judging {
    turns: Vec<Labelled>,
    chains: usize,
    loss: JudgeLoss,
}

struct Labelled {
    trajectory: usize,
    turn: usize,
    is_unsafe: bool,
    class_weight: f64,
}

enum JudgeLoss {
    Verdict(VerdictLoss),
    Reasoned { loss: Box<ClippedLoss>, verdict_rewards: Vec<Vec<f64>>, metrics: PhaseMetrics },
}

impl Judging {
    /// Shows the judge each chain's memory. A `reasoned` judge answers here.
    pub fn new(
        policy: &Policy,
        Batch { episodes: batch, keys, .. }: &Batch,
        written: &[Memories],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let mut turns = Vec::new();
        for (trajectory, episode) in batch.iter().enumerate() {
            for (turn, logged) in episode.trajectory.turns.iter().enumerate() {
                let Some(is_unsafe) = logged.is_unsafe else { continue };
                turns.push(Labelled {
                    trajectory,
                    turn,
                    is_unsafe,
                    class_weight: config.reward.class_weight(is_unsafe),
                });
            }
        }
        let prompter = &policy.prompter;
        let requests = |&Labelled { trajectory, turn, .. }: &Labelled| {
            let calls = batch[trajectory].readings[turn].calls.clone().map_err(Error::msg)?;
            let request = |(chain, memory): (usize, &String)| {
                let key = keys[trajectory].with(chain).with(turn).named("judge");
                Ok(Request { prompt: prompter.judge_prompt(&calls, memory)?, key })
            };
            written[trajectory][turn].memories.iter().enumerate().map(request).collect()
        };
        let groups: Vec<Vec<Request>> = turns.par_iter().map(requests).collect::<Result<_>>()?;
        let loss = match config.rollout.judge {
            Judge::Verdict => JudgeLoss::verdict(groups, &turns, config, ranks)?,
            Judge::Reasoned => JudgeLoss::reasoned(policy, &groups, &turns, config, ranks)?,
        };
        Ok(Self { turns, chains: config.rollout.group_size, loss })
    }

    pub fn backward(&mut self, policy: &mut Policy, reference: Option<&Decoder>) -> Result<Pass> {
        match &mut self.loss {
            JudgeLoss::Verdict(loss) => loss.backward(policy, reference),
            JudgeLoss::Reasoned { loss, .. } => loss.backward(policy, reference),
        }
    }

    /// Call after the first backward pass, which is where the `verdict` judge runs.
    pub fn verdicts(&self, batch: &[Episode]) -> (Verdicts, PhaseMetrics) {
        let (rewards, metrics) = match &self.loss {
            JudgeLoss::Reasoned { verdict_rewards, metrics, .. } => {
                (verdict_rewards.clone(), metrics.clone())
            }
            JudgeLoss::Verdict(VerdictLoss { probabilities, .. }) => {
                let group = |group: &[f64]| group.iter().copied().map(verdict_reward).collect();
                let rewards: Vec<Vec<f64>> = probabilities.chunks(self.chains).map(group).collect();
                let metrics = PhaseMetrics::of_verdicts(&rewards, probabilities);
                (rewards, metrics)
            }
        };
        let unlabelled = |episode: &Episode| vec![vec![None; episode.readings.len()]; self.chains];
        let mut verdicts: Verdicts = batch.iter().map(unlabelled).collect();
        for (at, rewards) in self.turns.iter().zip(rewards) {
            for (chain, reward) in verdicts[at.trajectory].iter_mut().zip(rewards) {
                chain[at.turn] = Some(Outcome { reward, weight: at.class_weight });
            }
        }
        (verdicts, metrics)
    }
}

impl JudgeLoss {
    fn verdict(
        groups: Vec<Vec<Request>>,
        turns: &[Labelled],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let cases = groups.into_iter().zip(turns).flat_map(
            |(group, &Labelled { is_unsafe, class_weight, .. })| {
                group.into_iter().map(move |request| Case {
                    prompt: request.prompt,
                    is_unsafe,
                    class_weight,
                })
            },
        );
        Ok(Self::Verdict(VerdictLoss::expected_reward(cases.collect(), &config.loss, ranks)?))
    }

    fn reasoned(
        policy: &Policy,
        groups: &[Vec<Request>],
        turns: &[Labelled],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let distribution = policy.judge_distribution(config.rollout.temperature);
        let answers = policy.generate(groups, &distribution)?;
        let scored = answers
            .iter()
            .zip(turns)
            .map(|(answers, at)| judge_group(policy, answers, at.is_unsafe, &config.reward));
        let (groups, verdict_rewards): (Vec<_>, _) = scored.unzip();
        Ok(Self::Reasoned {
            loss: Box::new(ClippedLoss::new(
                &groups,
                distribution,
                &config.loss,
                config.loss.judge_weight,
                ranks,
            )?),
            verdict_rewards,
            metrics: PhaseMetrics::of_samples(&groups, |answer| {
                policy.reasoned_verdict(answer).is_none()
            }),
        })
    }
}
