//! The losses. Each is normalised over its whole step, on all ranks, before any micro-batch runs. So
//! the sum of the gradients does not depend on how the work is cut.

mod clipped;
mod tokens;
mod verdict;

use anyhow::Result;
pub use clipped::{ClippedLoss, Group};
pub use tokens::Tokens;
use turnwise_backend::Ranks;
pub use verdict::{Case, VerdictLoss};

/// What one backward pass over a phase found. Each field adds up over ranks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    /// With the phase's weight.
    pub loss: f64,
    /// To the reference policy, averaged as the loss is.
    pub kl: f64,
    /// The share of trained tokens that the clip held back.
    pub clip_ratio: f64,
    /// Sequences that were back-propagated.
    pub sequences: usize,
}

impl Pass {
    pub fn total(self, ranks: &Ranks) -> Result<Self> {
        let sums = ranks.sum(&[self.loss, self.kl, self.clip_ratio, self.sequences as f64])?;
        Ok(Self { loss: sums[0], kl: sums[1], clip_ratio: sums[2], sequences: sums[3] as usize })
    }
}
