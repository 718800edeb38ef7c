//! Each command makes one call into a library, and returns what goes to stdout.

use std::fs::File;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::CommandFactory;
use turnwise_backend::{Launch, Ranks};
use turnwise_data::{BadInput, Dataset, Place, files};
use turnwise_rollout::Stored;
use turnwise_rollout::eval::Evaluation;
use turnwise_trainer::{Config, Contents};

use crate::arguments::{Calibrate, Command, Eval, Export, Init, Report, Shipped, Train};

pub fn run(command: Command) -> Result<String> {
    match command {
        Command::Init(arguments) => init(arguments),
        Command::Report(Report { run, out }) => {
            let out = out.unwrap_or_else(|| run.join("report.html"));
            turnwise_trainer::report(&run, &out)?;
            Ok(format!("Report: {}", out.display()))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "turnwise", &mut script);
            Ok(String::from_utf8(script)?)
        }
        Command::Arena(command) => crate::arena::run(command),
        Command::Data(command) => crate::data::run(command),
        Command::Train(arguments) => train(arguments),
        Command::Eval(arguments) => eval(arguments),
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

fn eval(arguments: Eval) -> Result<String> {
    let compute = arguments.placement.compute()?;
    let dataset = Dataset::open_labelled(&arguments.data)?;
    if let Some(path) = arguments.predictions.as_ref().filter(|path| dataset.reads(path)) {
        return Err(BadInput::at(path.display(), "--predictions would overwrite this data").into());
    }
    if let Some(path) =
        arguments.journal.as_ref().filter(|&path| arguments.predictions.as_ref() == Some(path))
    {
        return Err(
            BadInput::at(path.display(), "--predictions would overwrite the journal").into()
        );
    }
    let stored = Stored::load(&arguments.guard, compute)?;
    let limit = arguments.limit.map_or(usize::MAX, usize::from);
    let (report, _) = stored.with_journal(arguments.journal.as_deref(), |guard| {
        let evaluation =
            Evaluation { limit, ranks: &Ranks::alone(), show: &[], guard, go_on: &|| Ok(()) };
        let run =
            |predictions: &mut dyn io::Write| evaluation.run(&stored.policy, &dataset, predictions);
        match &arguments.predictions {
            Some(path) => files::write_file(path, |out| run(out)),
            None => run(&mut io::sink()),
        }
    })?;
    Ok(if arguments.json { serde_json::to_string_pretty(&report)? } else { report.to_string() })
}
