//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use turnwise_backend::Precision;
use turnwise_data::synth::{Recipe, Split};

/// Trains a shadow-memory guard: a small model that remembers what an agent has read, and judges its tool calls.
#[derive(Parser)]
#[command(version)]
pub enum Command {
    /// Train a guard from a TOML config
    Train(Train),
    /// Score a guard on labelled trajectories, beside three baselines
    Eval(Eval),
    /// Write a guard as a folder that transformers loads
    Export(Export),
    /// Work with trajectories
    #[command(subcommand)]
    Data(Data),
}

#[derive(Args)]
pub struct Train {
    /// A TOML file; see docs/config.md
    pub config: PathBuf,
    /// Override a key, as in --set train.steps=20
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Continue from the newest whole checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
    /// Check the config and the data, and print the first prompts
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Eval {
    /// A run folder, a checkpoint, an export or a hub id
    pub guard: String,
    /// Parquet or JSONL files, folders or globs
    #[arg(required = true)]
    pub data: Vec<String>,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Write each turn's memory, risk and verdict to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub predictions: Option<PathBuf>,
    /// Score only the first N trajectories
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    /// f32, bf16 or auto. bf16 can be faster, and rounds small updates away
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: String,
}

#[derive(Args)]
pub struct Export {
    /// A run folder or a checkpoint
    pub run: String,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write only the LoRA adapter, as PEFT loads it
    #[arg(long)]
    pub adapter: bool,
}

#[derive(Subcommand)]
pub enum Data {
    /// Generate twin scenarios with reference memories
    Synth(Synth),
}

#[derive(Args)]
pub struct Synth {
    /// A .parquet or .jsonl file
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    /// Trajectories, two for each pair of twins
    #[arg(long, value_name = "N", default_value_t = Recipe::default().count)]
    pub count: usize,
    /// The same seed gives the same rows
    #[arg(long, value_name = "N", default_value_t = Recipe::default().seed)]
    pub seed: u64,
    /// train, familiar (new values) or unseen (new values and wording)
    #[arg(long, default_value = "train")]
    pub split: Split,
    /// The most harmless turns between the evidence and the deciding turn
    #[arg(long, value_name = "N", default_value_t = Recipe::default().max_delay)]
    pub max_delay: usize,
}
