//! Trajectories: their type, their files, and a generator of twin scenarios.

pub mod chat;
mod dataset;
pub mod decode;
mod error;
pub mod files;
mod groups;
mod journal;
mod json_file;
mod key;
mod mage;
pub mod messages;
mod mixture;
pub mod notes;
pub mod panics;
mod parquet_file;
pub mod parse;
mod provenance;
mod records;
mod shuffle;
mod strict_toml;
pub mod synth;
pub mod table;
mod trajectory;

#[cfg(test)]
mod tests;

pub use dataset::{Dataset, Summary, has_data_ending, paths, write_trajectories};
pub use error::{BadInput, Place};
pub use groups::GroupSizes;
pub use journal::Journal;
pub use key::Key;
pub use mixture::{Mixed, Mixture};
pub use provenance::provenance_denials;
pub use records::{Record, Records};
pub use shuffle::{Order, Shuffled};
pub use strict_toml::StrictToml;
pub use trajectory::{Call, Labeller, Message, Role, Trajectory, Turn};
