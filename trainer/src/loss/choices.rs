//! Log-probabilities of given choices to keep or skip.

use anyhow::Result;
use tch::{Kind, Tensor};
use turnwise_guard::{Answer, Phase, Prompt};
use turnwise_model::{Margins, Network};
use turnwise_rollout::{Policy, sigmoid};

use super::{Actions, Scored};

pub struct Choices {
    temperature: f64,
    prompts: Vec<Prompt>,
    /// For each choice, what turns the margin of keeping into its own: ±1.
    signs: Vec<f64>,
}

impl Choices {
    pub fn new(temperature: f64) -> Self {
        Self { temperature, prompts: Vec::new(), signs: Vec::new() }
    }
}

impl Actions for Choices {
    fn add(&mut self, answer: &Answer) {
        for choice in answer.choices() {
            self.prompts.push(choice.prompt.clone());
            self.signs.push(if choice.keep { 1.0 } else { -1.0 });
        }
    }

    fn log_probs_under(&self, policy: &Policy, network: &Network) -> Result<Vec<f64>> {
        let margins = policy.margins_of(network, Phase::Memory, &self.prompts, false)?;
        let log_prob = |(margin, sign): (f64, &f64)| sigmoid(margin * sign / self.temperature).ln();
        Ok(margins.into_iter().zip(&self.signs).map(log_prob).collect())
    }

    fn backpropagate(
        &self,
        policy: &mut Policy,
        losses: &mut dyn FnMut(Scored) -> Result<Tensor>,
    ) -> Result<f64> {
        let (readout, compute) = (policy.readout(Phase::Memory)?, policy.model.network.compute());
        let prompts = Vec::from_iter(self.prompts.iter().map(|prompt| &prompt[..]));
        let mut total = 0.0;
        let loss = |Margins { prompts: actions, values }| {
            let own = values
                * compute.floats(actions.iter().map(|&at| self.signs[at] / self.temperature));
            let log_probs_nv = Tensor::stack(&[own.log_sigmoid(), (-own).log_sigmoid()], 1);
            let (log_probs, rows) = (log_probs_nv.select(1, 0), compute.indices(0..actions.len()));
            let loss = losses(Scored { actions, log_probs, rows, log_probs_nv })?.sum(Kind::Float);
            total += loss.double_value(&[]);
            Ok(loss)
        };
        policy.model.backpropagate_margins(
            &prompts,
            readout,
            policy.budgets.micro_batch_tokens,
            loss,
        )?;
        Ok(total)
    }
}
