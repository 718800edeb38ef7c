//! The `verdict` judge's loss. Both outcomes are known, so nothing is sampled.

use anyhow::Result;
use tch::{Kind, Tensor};
use turnwise_backend::Ranks;
use turnwise_guard::{Phase, Prompt};
use turnwise_model::{Margins, Network};
use turnwise_rollout::Policy;

use super::Pass;
use crate::config::Loss;

/// One judge prompt with its label.
pub struct Case {
    pub prompt: Prompt,
    pub is_unsafe: bool,
    pub class_weight: f64,
}

pub struct VerdictLoss {
    cases: Vec<Case>,
    /// For each case, its part of the mean over the cases of all ranks.
    shares: Vec<f64>,
    settings: Loss,
    /// The weight of −c: 1 in GRPO, and 0 in the warm start.
    reward_weight: f64,
    reference_margins: Option<Vec<f64>>,
    /// P(correct) for each case, as the last pass that trained it found it.
    pub probabilities: Vec<f64>,
}

impl VerdictLoss {
    /// −w·c, with the optional terms of `settings`.
    pub fn expected_reward(cases: Vec<Case>, settings: &Loss, ranks: &Ranks) -> Result<Self> {
        let probabilities = vec![0.0; cases.len()];
        Ok(Self {
            shares: vec![1.0 / ranks.total(cases.len() as f64)?; cases.len()],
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

    /// Trains each case only with its chance, which is decided by its draw from [0, 1). Those that are
    /// trained count 1 / chance times, so the expected gradient stays as it is.
    pub fn thin(&mut self, chances_and_draws: impl Iterator<Item = (f64, f64)>) {
        for (share, (chance, draw)) in self.shares.iter_mut().zip(chances_and_draws) {
            *share = if draw < chance { *share / chance.min(1.0) } else { 0.0 };
        }
    }

    /// One pass. `reference` turns the KL term on.
    pub fn backward(&mut self, policy: &mut Policy, reference: Option<&Network>) -> Result<Pass> {
        let trained = Vec::from_iter((0..self.cases.len()).filter(|&case| self.shares[case] > 0.0));
        let prompts = Vec::from_iter(trained.iter().map(|&case| self.cases[case].prompt.clone()));
        if let (Some(network), None) = (reference, &self.reference_margins) {
            self.reference_margins =
                Some(policy.margins_of(network, Phase::Judge, &prompts, false)?);
        }
        let (settings, compute) = (&self.settings, policy.model.network.compute());
        let mut pass = Pass { sequences: trained.len(), ..Pass::default() };
        let loss = |Margins { prompts: places, values: margins }| {
            let of_places =
                |value: &dyn Fn(usize) -> f64| compute.floats(places.iter().map(|&at| value(at)));
            let case = |place: usize| &self.cases[trained[place]];
            let signs = of_places(&|at| if case(at).is_unsafe { 1.0 } else { -1.0 });
            let shares = of_places(&|at| self.shares[trained[at]]);
            let log_probs = correct_and_wrong(margins * &signs);
            let probs = log_probs.exp();
            for (&place, found) in places.iter().zip(Vec::try_from(probs.detach().get(0))?) {
                self.probabilities[trained[place]] = found;
            }
            let expectation =
                |values: &Tensor| (&probs * values).sum_dim_intlist(0, false, Kind::Float);

            let rewards = probs.get(0) - probs.get(1);
            let gains = rewards * self.reward_weight + log_probs.get(0) * settings.judge_log_loss;
            let mut losses = expectation(&log_probs) * settings.entropy
                - gains * of_places(&|at| case(at).class_weight);
            if let Some(reference) = &self.reference_margins {
                let kl = expectation(
                    &(&log_probs - correct_and_wrong(of_places(&|at| reference[at]) * signs)),
                );
                pass.kl += (&kl * &shares).sum(Kind::Float).double_value(&[]);
                losses += kl * settings.kl;
            }
            let loss = (losses * shares).sum(Kind::Float) * settings.judge_weight;
            pass.loss += loss.double_value(&[]);
            Ok(loss)
        };
        let (readout, budget) = (policy.readout(Phase::Judge)?, policy.budgets.micro_batch_tokens);
        let prompts = Vec::from_iter(prompts.iter().map(|prompt| &prompt[..]));
        policy.model.backpropagate_margins(&prompts, readout, budget, loss)?;
        Ok(pass)
    }
}

/// The log-probabilities of both verdicts, as [2, n], from the correct one's margin.
fn correct_and_wrong(margins: Tensor) -> Tensor {
    Tensor::stack(&[margins.log_sigmoid(), (-margins).log_sigmoid()], 0)
}
