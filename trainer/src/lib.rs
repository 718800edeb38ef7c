//! Trains a guard: the config, the losses, the optimiser, the step, and the run around them.

pub mod batch;
pub mod config;
pub mod diagnosis;
mod dry_run;
mod export;
mod grpo;
mod judging;
pub mod loss;
pub mod memory;
mod metrics;
mod optimizer;
mod report;
mod run;
pub mod scoring;
mod setup;
mod shards;
mod warmup;

pub use config::Config;
pub use dry_run::dry_run;
pub use export::{Contents, export};
pub use optimizer::AdamW;
pub use report::{evaluation_data, is_run, report};
pub use run::train;
