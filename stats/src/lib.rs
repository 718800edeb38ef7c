//! Classification scores and their intervals, as pure functions.

mod bootstrap;
mod scores;

pub use bootstrap::{Estimate, bootstrap};
pub use scores::{Confusion, auroc, share};
