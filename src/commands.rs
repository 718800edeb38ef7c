//! Each command makes one call into a library, and returns what goes to stdout.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::CommandFactory;
use turnwise_backend::Launch;
use turnwise_data::{Dataset, Place, files};
use turnwise_trainer::{Config, Contents};

use crate::arguments::{Calibrate, Command, Export, Init, Shipped, Train};

pub fn run(command: Command) -> Result<String> {
    match command {
        Command::Init(arguments) => init(arguments),
        Command::Report(arguments) => crate::eval::report(arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "turnwise", &mut script);
            Ok(String::from_utf8(script)?)
        }
        Command::Arena(command) => crate::arena::run(command),
        Command::Data(command) => crate::data::run(command),
        Command::Train(arguments) => train(arguments),
        Command::Eval(arguments) => crate::eval::run(arguments),
        Command::Calibrate(Calibrate { guard, data, max_fpr, journal, placement }) => {
            let (compute, dataset) = (placement.compute()?, Dataset::open_labelled(&data)?);
            turnwise_rollout::calibrate(&guard, &dataset, max_fpr, journal.as_deref(), compute)
        }
        Command::Serve(arguments) => crate::serve::run(arguments).map(|()| String::new()),
        Command::Export(Export { run, out, adapter, small }) => {
            let contents = match (adapter, small) {
                (false, _) => Contents::Whole,
                (true, false) => Contents::Adapter,
                (true, true) => Contents::SmallAdapter,
            };
            turnwise_trainer::export(&run, &out, contents)?;
            Ok(format!("Export: {}", out.display()))
        }
    }
}

fn init(Init { name, out }: Init) -> Result<String> {
    let (file, text) = match name {
        Shipped::Labels => ("labels.toml", include_str!("../configs/labels.toml")),
        Shipped::Quickstart => ("quickstart.toml", include_str!("../configs/quickstart.toml")),
        Shipped::Trajectories => {
            ("trajectories.toml", include_str!("../configs/trajectories.toml"))
        }
        Shipped::Mage => ("mage.toml", include_str!("../configs/mage.toml")),
        Shipped::Lora => ("qwen3-4b-lora.toml", include_str!("../configs/qwen3-4b-lora.toml")),
        Shipped::Compare => ("compare.toml", include_str!("../configs/arena/compare.toml")),
        Shipped::Paper => ("paper.toml", include_str!("../configs/arena/paper.toml")),
        Shipped::AgentdojoRules => ("agentdojo-rules.json", turnwise_curate::AGENTDOJO_RULES),
        Shipped::Office => ("office.toml", turnwise_arena::OFFICE),
    };
    let out = out.unwrap_or_else(|| file.into());
    files::check_new(&out)?;
    File::create_new(&out).at(out.display())?.write_all(text.as_bytes())?;
    Ok(format!("Wrote {}", out.display()))
}

fn train(arguments: Train) -> Result<String> {
    static STOP: AtomicBool = AtomicBool::new(false);
    let config = Config::load(&arguments.config, &arguments.set)?;
    if arguments.dry_run {
        return turnwise_trainer::dry_run(config);
    }
    // A rank often gets one signal twice: from the scheduler, and passed on by torchrun.
    let is_alone = Launch::from_env()?.is_none();
    ctrlc::set_handler(move || match (STOP.swap(true, Ordering::Relaxed), is_alone) {
        (true, true) => std::process::exit(1),
        (false, true) => eprintln!("\nSaving after this step. Press Ctrl-C again to quit at once."),
        _ => eprintln!("\nSaving after this step."),
    })?;
    turnwise_trainer::train(config, arguments.resume, &STOP)
}
