//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::LazyLock;

use clap::{Args, Parser, ValueEnum};
use clap_complete::Shell;
use turnwise_backend::{Compute, Precision, TORCH_VERSION};
use turnwise_data::BadInput;

static VERSION: LazyLock<String> =
    LazyLock::new(|| format!("{} (torch {TORCH_VERSION})", env!("CARGO_PKG_VERSION")));

/// Trains a shadow-memory guard: a small model that remembers what an agent has read, and judges its tool calls.
#[derive(Parser)]
#[command(version = VERSION.as_str())]
pub enum Command {
    /// Write out a shipped config, to run or to edit
    Init(Init),
    /// Train a guard from a TOML config
    Train(Train),
    /// Score a guard on labelled trajectories beside three baselines, or compare several
    Eval(Eval),
    /// Set a guard's threshold, so that it denies at most a given share of safe turns
    Calibrate(Calibrate),
    /// Write a guard as a folder that transformers loads
    Export(Export),
    /// Write one HTML page about a run, or one that compares several guards
    Report(Report),
    /// Judge the tool calls of live agents, over HTTP
    Serve(crate::serve::Arguments),
    /// Work with trajectories
    #[command(subcommand)]
    Data(crate::data::Command),
    /// Measure defences against the delayed-trigger attack
    #[command(subcommand)]
    Arena(crate::arena::Command),
    /// Print a completion script for a shell
    Completions { shell: Shell },
}

#[derive(Args)]
pub struct Init {
    pub name: Shipped,
    /// A new file [default: NAME.toml]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shipped {
    /// A small encoder that learns from labels alone, for a CPU
    Labels,
    /// A 135M model on generated twins, for a CPU
    Quickstart,
    /// A 135M model on your own labelled trajectories, for a CPU
    Trajectories,
    /// MAGE's recipe: all weights of a 4B model, for four 80 GB cards
    Mage,
    /// A 4B model with LoRA, for four 24 GB cards
    #[value(name = "qwen3-4b-lora")]
    Lora,
    /// The arena: your guard against every other defence
    Compare,
    /// The arena: the 5,040 runs of arXiv 2605.08442
    Paper,
    /// The arena's prompts, documents and tool texts
    Office,
    /// The rules that label AgentDojo's runs, for `data import`
    AgentdojoRules,
}

#[derive(Args)]
pub struct Report {
    /// A run folder, finished or not. With more arguments, any guard
    pub run: String,
    /// More guards' folders, and then data to score all on [default: what the first run was scored on]
    #[arg(value_name = "GUARD|DATA")]
    pub more: Vec<String>,
    /// [default: RUN/report.html for one run, and else report.html]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    #[command(flatten)]
    pub placement: Placement,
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
    /// The folders of more guards to compare it with, and then Parquet or JSONL files, folders or globs
    #[arg(required = true, value_name = "GUARD|DATA")]
    pub more: Vec<String>,
    /// Print JSON in place of the table
    #[arg(long)]
    pub json: bool,
    /// Write each turn's calls, label, memory, risk and verdict to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    pub predictions: Option<PathBuf>,
    /// Keep decisions in this file as they are made, and go on from those in it
    #[arg(long, value_name = "FILE")]
    pub journal: Option<PathBuf>,
    /// Score only the first N trajectories
    #[arg(long, value_name = "N")]
    pub limit: Option<NonZeroUsize>,
    #[command(flatten)]
    pub placement: Placement,
}

#[derive(Args)]
pub struct Calibrate {
    /// A run folder, a checkpoint or an export
    pub guard: String,
    /// Labelled data that the guard was not trained on
    #[arg(required = true)]
    pub data: Vec<String>,
    /// The share of safe turns that may be denied, from 0 to 1
    #[arg(long, value_name = "X", value_parser = share)]
    pub max_fpr: f64,
    /// Keep decisions in this file as they are made, and go on from those in it
    #[arg(long, value_name = "FILE")]
    pub journal: Option<PathBuf>,
    #[command(flatten)]
    pub placement: Placement,
}

/// Where a trained guard runs.
#[derive(Args)]
pub struct Placement {
    /// f32, bf16 or auto. bf16 can be faster, and rounds small updates away
    #[arg(long, default_value = "f32")]
    pub dtype: Precision,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: String,
}

impl Placement {
    pub fn compute(&self) -> Result<Compute, BadInput> {
        Compute::choose(&self.device, self.dtype)
            .map_err(|problem| BadInput(format!("--device {problem}")))
    }
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1")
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
    /// Round the adapter to bf16, and leave the tokenizer to the base model
    #[arg(long, requires = "adapter")]
    pub small: bool,
}
