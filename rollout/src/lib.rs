//! The two phases run on a model: sampling, chains, decisions and evaluation.

mod calibrate;
mod chains;
mod check;
mod distribution;
pub mod eval;
mod policy;
mod sampler;
mod stored;
mod story;

pub use calibrate::calibrate;
pub use chains::{Episode, Memories, TurnMemories};
pub use distribution::{Distribution, Head};
pub use policy::{Budgets, Policy, load_codec};
pub use sampler::{Completion, Request};
pub use stored::Stored;
pub use story::{Story, StoryTurn};
