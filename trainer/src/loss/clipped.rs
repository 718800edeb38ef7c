//! GRPO's clipped objective over the sampled tokens of one phase.

use anyhow::Result;
use tch::{Kind, Tensor};
use turnwise_backend::Ranks;
use turnwise_model::Decoder;
use turnwise_rollout::{Completion, Distribution, Policy};

use super::{Pass, Tokens};
use crate::config::{Average, Loss};

/// The samples of one trajectory, turn, piece and phase.
pub struct Group<'a> {
    pub completions: &'a [Completion],
    pub rewards: Vec<f64>,
    /// With the class weight.
    pub advantages: Vec<f64>,
    /// 1 / the pieces of its turn.
    pub weight: f64,
}

pub struct ClippedLoss {
    settings: Loss,
    phase_weight: f64,
    tokens: Tokens,
    /// On all ranks.
    trained_tokens: f64,
    // One value for each token.
    advantages: Vec<f64>,
    /// Over all ranks and groups, skipped ones too, these sum to 1.
    shares: Vec<f64>,
    /// From the first pass, whose ratio is therefore exactly 1.
    old_log_probs: Vec<Option<f64>>,
    reference_log_probs: Option<Vec<f64>>,
}

impl ClippedLoss {
    /// `distribution` must be the one that the completions were drawn from.
    pub fn new(
        groups: &[Group],
        distribution: Distribution,
        settings: &Loss,
        phase_weight: f64,
        ranks: &Ranks,
    ) -> Result<Self> {
        let size = |completion: &Completion| match settings.average {
            Average::Sequence => 1.0,
            Average::Token => completion.tokens.len() as f64,
        };
        let total: f64 =
            groups.iter().map(|g| g.weight * g.completions.iter().map(size).sum::<f64>()).sum();
        let total = ranks.total(total)?;
        let may_skip = settings.skip_ties && settings.kl == 0.0 && settings.entropy == 0.0;
        let teaches = |group: &&Group| !may_skip || group.advantages.iter().any(|&a| a != 0.0);

        let (mut tokens, mut advantages, mut shares) =
            (Tokens::new(distribution), Vec::new(), Vec::new());
        for group in groups.iter().filter(teaches) {
            for (completion, &advantage) in group.completions.iter().zip(&group.advantages) {
                let length = completion.tokens.len();
                tokens.push(&completion.prompt, &completion.tokens);
                advantages.extend(vec![advantage; length]);
                shares
                    .extend(vec![group.weight * size(completion) / total / length as f64; length]);
            }
        }
        let old_log_probs = vec![None; shares.len()];
        Ok(Self {
            trained_tokens: ranks.total(shares.len() as f64)?,
            settings: settings.clone(),
            phase_weight,
            tokens,
            advantages,
            shares,
            old_log_probs,
            reference_log_probs: None,
        })
    }

    /// One pass. `reference` turns the KL term on.
    pub fn backward(&mut self, policy: &mut Policy, reference: Option<&Decoder>) -> Result<Pass> {
        if let (Some(decoder), None) = (reference, &self.reference_log_probs) {
            self.reference_log_probs =
                Some(self.tokens.log_probs(decoder, policy.budgets.micro_batch_tokens)?);
        }
        let (settings, compute) = (&self.settings, policy.model.decoder.compute);
        let (mut kl, mut clipped) = (0.0, 0.0);
        let loss = self.tokens.backpropagate(policy, |scored| {
            let of_tokens =
                |all: &[f64]| compute.floats(scored.tokens.iter().map(|&token| all[token]));
            let (advantages, shares) = (of_tokens(&self.advantages), of_tokens(&self.shares));
            let now = scored.tokens.iter().zip(Vec::<f64>::try_from(scored.log_probs.detach())?);
            let old = compute
                .floats(now.map(|(&token, now)| *self.old_log_probs[token].get_or_insert(now)));

            let ratio = (&scored.log_probs - old).exp();
            let free = &ratio * &advantages;
            let held = ratio.detach().clamp(1.0 - settings.clip_low, 1.0 + settings.clip_high)
                * &advantages;
            let is_held = held.lt_tensor(&free);
            clipped += sum(&is_held);
            let mut losses = -held.where_self(&is_held, &free);
            if let Some(reference) = &self.reference_log_probs {
                // Schulman's k3 estimate: unbiased, and never negative.
                let log_ratio = of_tokens(reference) - &scored.log_probs;
                let estimate = log_ratio.expm1() - log_ratio;
                kl += sum(&(&estimate * &shares));
                losses += estimate * settings.kl;
            }
            if settings.entropy > 0.0 {
                losses -= scored.entropies() * settings.entropy;
            }
            Ok(losses * shares * self.phase_weight)
        })?;
        let clip_ratio = clipped / self.trained_tokens.max(1.0);
        Ok(Pass { loss, kl, clip_ratio, sequences: self.tokens.sequences() })
    }
}

fn sum(values: &Tensor) -> f64 {
    values.detach().sum(Kind::Double).double_value(&[])
}
