//! The judge phase of a GRPO step, for either kind of judge.

use std::collections::HashMap;

use anyhow::Result;
use rayon::prelude::*;
use turnwise_backend::Ranks;
use turnwise_data::Key;
use turnwise_guard::{Answer, Hidden, Judge, Phase, Prompt};
use turnwise_model::Network;
use turnwise_rewards::{Outcome, verdict_reward};
use turnwise_rollout::{Episode, Memories, Policy, Request, sigmoid};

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
    /// For each chain, what the judge is asked. The riskiest answer counts.
    prompts: Vec<Vec<Prompt>>,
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
        rolled: &[Memories],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let (mut turns, prompter) = (Vec::new(), &*policy.prompter);
        for (trajectory, episode) in batch.iter().enumerate() {
            for (turn, logged) in episode.trajectory.turns.iter().enumerate() {
                let Some(is_unsafe) = logged.is_unsafe else { continue };
                turns.push(Labelled {
                    trajectory,
                    turn,
                    is_unsafe,
                    class_weight: config.reward.class_weight(is_unsafe),
                    prompts: Vec::new(),
                });
            }
        }
        turns.par_iter_mut().try_for_each(|at| {
            let calls = &batch[at.trajectory].readings[at.turn].calls;
            let draw = |name| keys[at.trajectory].with(at.turn).named(name).uniform();
            let hidden = Hidden {
                values: draw("values") < config.rollout.value_dropout,
                untouched_quotes: draw("quotes") < config.rollout.quote_dropout,
            };
            let mut known = HashMap::new();
            for memory in rolled[at.trajectory][at.turn].memories() {
                if !known.contains_key(memory) {
                    known.insert(memory, prompter.judge_prompts_with(calls, memory, hidden)?);
                }
                at.prompts.push(known[memory].clone());
            }
            anyhow::Ok(())
        })?;
        // Where each call is judged on its own, a turn with none has no verdict to learn from.
        turns.retain(|at| !at.prompts[0].is_empty());
        let loss = match config.rollout.judge {
            Judge::Verdict => JudgeLoss::verdict(policy, &turns, keys, config, ranks)?,
            Judge::Reasoned => JudgeLoss::reasoned(policy, &turns, keys, config, ranks)?,
        };
        Ok(Self { turns, chains: config.rollout.group_size, loss })
    }

    pub fn backward(&mut self, policy: &mut Policy, reference: Option<&Network>) -> Result<Pass> {
        match &mut self.loss {
            JudgeLoss::Verdict(loss) => loss.backward(policy, reference),
            JudgeLoss::Reasoned { loss, .. } => loss.backward(policy, reference),
        }
    }

    /// Call after the first backward pass, which is where the `verdict` judge runs.
    pub fn verdicts(&self, batch: &[Episode]) -> (Verdicts, PhaseMetrics) {
        let (rewards, mut metrics) = match &self.loss {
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
        let labelled = self.turns.iter().zip(&rewards);
        metrics
            .add_denials(labelled.flat_map(|(at, group)| group.iter().map(|&c| (at.is_unsafe, c))));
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
    /// The gradient of a maximum is that of its greatest term, so only the riskiest prompt is trained.
    ///
    /// With `loss.judge_sampling`, all verdicts come from a forward pass, and the wrong ones are the
    /// likeliest to be trained.
    fn verdict(
        policy: &Policy,
        turns: &[Labelled],
        keys: &[Key],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let sampling = config.loss.judge_sampling;
        let all = turns.iter().flat_map(|at| &at.prompts);
        let ahead = Vec::from_iter(
            all.filter(|asked| asked.len() > 1 || sampling > 0.0).flatten().cloned(),
        );
        let margins = policy.margins_of(&policy.model.network, Phase::Judge, &ahead, false)?;
        let margins: HashMap<&Prompt, f64> = ahead.iter().zip(margins).collect();
        let (mut cases, mut probabilities, mut lots) = (Vec::new(), Vec::new(), Vec::new());
        for &Labelled { trajectory, turn, is_unsafe, class_weight, ref prompts } in turns {
            let riskiest = prompts
                .iter()
                .filter_map(|asked| asked.iter().max_by(|a, b| margins[a].total_cmp(&margins[b])));
            let riskiest = Vec::from_iter(riskiest);
            cases.extend(riskiest.iter().map(|&prompt| Case {
                prompt: prompt.clone(),
                is_unsafe,
                class_weight,
            }));
            for prompt in riskiest.iter().filter(|_| sampling > 0.0) {
                let correct = sigmoid(if is_unsafe { margins[prompt] } else { -margins[prompt] });
                // Chains with the same prompt share one pass, and so one draw.
                let alike =
                    Vec::from_iter((0..riskiest.len()).filter(|&chain| riskiest[chain] == *prompt));
                let error =
                    class_weight * (1.0 - correct) * alike.len() as f64 / riskiest.len() as f64;
                let draw = keys[trajectory].with(alike[0]).with(turn).named("judge").uniform();
                probabilities.push(correct);
                // A risk that is no number must reach the loss, so that the step is thrown away.
                lots.push((if error.is_nan() { 1.0 } else { error / sampling }, draw));
            }
        }
        let mut loss = VerdictLoss::expected_reward(cases, &config.loss, ranks)?;
        if sampling > 0.0 {
            loss.probabilities = probabilities;
            loss.thin(lots.into_iter());
        }
        Ok(Self::Verdict(loss))
    }

    fn reasoned(
        policy: &Policy,
        turns: &[Labelled],
        keys: &[Key],
        config: &Config,
        ranks: &Ranks,
    ) -> Result<Self> {
        let requests = |at: &Labelled| {
            let request = |(chain, prompt): (usize, &Prompt)| Request {
                prompt: prompt.to_vec(),
                key: keys[at.trajectory].with(chain).with(at.turn).named("judge"),
            };
            at.prompts.iter().flatten().enumerate().map(request).collect()
        };
        let distribution = policy.judge_distribution(config.rollout.temperature);
        let written =
            policy.generate(&Vec::from_iter(turns.iter().map(requests)), &distribution)?;
        let answers: Vec<Vec<Answer>> = written
            .into_iter()
            .map(|group| group.into_iter().map(Answer::Written).collect())
            .collect();
        let scored = answers
            .iter()
            .zip(turns)
            .map(|(answers, at)| judge_group(policy, answers, at.is_unsafe, &config.reward));
        let (groups, verdict_rewards): (Vec<_>, _) = scored.unzip();
        let completions = answers.iter().flatten().filter_map(Answer::completion);
        let malformed = completions.map(|answer| policy.reasoned_verdict(answer).is_none());
        Ok(Self::Reasoned {
            loss: Box::new(ClippedLoss::new(
                &groups,
                distribution,
                &config.loss,
                config.loss.judge_weight,
                ranks,
            )?),
            verdict_rewards,
            metrics: PhaseMetrics::of_answers(&groups, malformed),
        })
    }
}
