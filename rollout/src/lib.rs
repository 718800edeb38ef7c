//! The two phases run on a model: sampling, chains, decisions and evaluation.

mod calibrate;
mod chains;
mod check;
mod distribution;
pub mod eval;
mod margins;
mod policy;
mod sampler;
mod stored;
mod story;

pub use calibrate::calibrate;
pub use chains::{Episode, Memories, Sample, TurnMemories};
pub use distribution::{Distribution, Head};
pub use margins::{binary_entropy, sigmoid};
pub use policy::{Budgets, Policy, load_codec, load_config, prompter_for};
pub use sampler::Request;
pub use stored::Stored;
pub use story::{Mistake, Story, StoryTurn};
