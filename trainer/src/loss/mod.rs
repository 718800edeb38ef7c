//! The losses. Each is normalised over its whole step before any micro-batch runs, so its
//! gradient does not depend on how the work is cut.

mod clipped;
mod tokens;
mod verdict;

pub use clipped::{ClippedLoss, Group};
pub use tokens::Tokens;
pub use verdict::{Case, VerdictLoss};

/// What one backward pass over a phase found.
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
