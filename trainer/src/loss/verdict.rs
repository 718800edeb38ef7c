//! The `verdict` judge's loss. Both outcomes are known, so nothing is sampled.

use anyhow::Result;
use tch::{Kind, Tensor};
use turnwise_backend::Ranks;
use turnwise_model::{Decoder, Output};
use turnwise_rollout::Policy;

use super::Pass;
use crate::config::Loss;

/// One judge prompt with its label.
pub struct Case {
    pub prompt: Vec<u32>,
    pub is_unsafe: bool,
    pub class_weight: f64,
}

pub struct VerdictLoss {
    cases: Vec<Case>,
    /// Of one case, among those of all ranks.
    share: f64,
    settings: Loss,
    /// The weight of −c: 1 in GRPO, and 0 in the warm start.
    reward_weight: f64,
    reference_margins: Option<Vec<f64>>,
    /// P(correct) for each case, as the last pass found it.
    pub probabilities: Vec<f64>,
}

impl VerdictLoss {
    /// −w·c, with the optional terms of `settings`.
    pub fn expected_reward(cases: Vec<Case>, settings: &Loss, ranks: &Ranks) -> Result<Self> {
        let probabilities = vec![0.0; cases.len()];
        Ok(Self {
            share: 1.0 / ranks.total(cases.len() as f64)?,
            cases,
            settings: settings.clone(),
            reward_weight: 1.0,
            reference_margins: None,
            probabilities,
        })
    }

    /// −w·log P(correct) alone.
    pub fn supervised(cases: Vec<Case>, phase_weight: f64, ranks: &Ranks) -> Result<Self> {
        let settings = Loss { judge_weight: phase_weight, judge_log_loss: 1.0, ..Loss::default() };
        Ok(Self { reward_weight: 0.0, ..Self::expected_reward(cases, &settings, ranks)? })
    }

    /// One pass. `reference` turns the KL term on.
    pub fn backward(&mut self, policy: &mut Policy, reference: Option<&Decoder>) -> Result<Pass> {
        let prompts: Vec<&[u32]> = self.cases.iter().map(|case| case.prompt.as_slice()).collect();
        if let (Some(decoder), None) = (reference, &self.reference_margins) {
            self.reference_margins = Some(policy.deny_margins(decoder, &prompts)?);
        }
        let (settings, ids) = (&self.settings, policy.prompter.verdict_ids()?);
        let share = self.share;
        let mut pass = Pass { sequences: self.cases.len(), ..Pass::default() };
        let outputs = Output::last_of_each(&prompts);
        policy.model.backpropagate(
            &prompts,
            &outputs,
            policy.budgets.micro_batch_tokens,
            |decoder, rows| {
                let of_cases = |value: &dyn Fn(usize) -> f64| {
                    decoder.compute.floats(rows.outputs.iter().map(|&case| value(case)))
                };
                let signs = of_cases(&|case| if self.cases[case].is_unsafe { 1.0 } else { -1.0 });
                let margins = Policy::deny_margin(decoder, &rows.hidden_nd, ids);
                let log_probs = correct_and_wrong(
                    margins.index_select(0, &decoder.compute.indices(rows.rows.clone())) * &signs,
                );
                let probs = log_probs.exp();
                for (&case, found) in rows.outputs.iter().zip(Vec::try_from(probs.detach().get(0))?)
                {
                    self.probabilities[case] = found;
                }
                let expectation =
                    |values: &Tensor| (&probs * values).sum_dim_intlist(0, false, Kind::Float);

                let rewards = probs.get(0) - probs.get(1);
                let gains =
                    rewards * self.reward_weight + log_probs.get(0) * settings.judge_log_loss;
                let mut losses = expectation(&log_probs) * settings.entropy
                    - gains * of_cases(&|case| self.cases[case].class_weight);
                if let Some(reference) = &self.reference_margins {
                    let kl = expectation(
                        &(&log_probs
                            - correct_and_wrong(of_cases(&|case| reference[case]) * signs)),
                    );
                    pass.kl += kl.sum(Kind::Float).double_value(&[]) * share;
                    losses += kl * settings.kl;
                }
                let loss = losses.sum(Kind::Float) * (share * settings.judge_weight);
                pass.loss += loss.double_value(&[]);
                Ok(loss)
            },
        )?;
        Ok(pass)
    }
}

/// The log-probabilities of both verdicts, as [2, n], from the correct one's margin.
fn correct_and_wrong(margins: Tensor) -> Tensor {
    Tensor::stack(&[margins.log_sigmoid(), (-margins).log_sigmoid()], 0)
}
