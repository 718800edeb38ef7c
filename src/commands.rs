//! Each command makes one call into a library, and returns what goes to stdout.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use turnwise_backend::Compute;
use turnwise_data::synth::Recipe;
use turnwise_data::{BadInput, Dataset, files, write_trajectories};
use turnwise_model::Tuning;
use turnwise_rollout::Policy;
use turnwise_rollout::eval::evaluate;
use turnwise_trainer::Config;

use crate::arguments::{Command, Data, Eval, Export, Synth, Train};

pub fn run(command: Command) -> Result<String> {
    match command {
        Command::Train(arguments) => train(arguments),
        Command::Eval(arguments) => eval(arguments),
        Command::Export(Export { run, out, adapter }) => {
            turnwise_rollout::export(&run, &out, adapter)?;
            Ok(format!("Export: {}", out.display()))
        }
        Command::Data(Data::Synth(Synth { out, count, seed, split, max_delay })) => {
            let recipe = Recipe { split, count, seed, max_delay };
            recipe.check().map_err(BadInput)?;
            write_trajectories(&out, recipe.generate())?;
            Ok(format!("Wrote {count} trajectories to {}", out.display()))
        }
    }
}

fn train(arguments: Train) -> Result<String> {
    static STOP: AtomicBool = AtomicBool::new(false);
    let config = Config::load(&arguments.config, &arguments.set)?;
    if arguments.dry_run {
        return turnwise_trainer::dry_run(config);
    }
    ctrlc::set_handler(|| {
        if STOP.swap(true, Ordering::Relaxed) {
            std::process::exit(1);
        }
        eprintln!("\nSaving after this step. Press Ctrl-C again to quit at once.");
    })?;
    turnwise_trainer::train(config, arguments.resume, &STOP)
}

fn eval(arguments: Eval) -> Result<String> {
    let compute = Compute::choose(&arguments.device, arguments.dtype)
        .map_err(|problem| BadInput(format!("--device {problem}")))?;
    let dataset = Dataset::open_labelled(&arguments.data)?;
    if let Some(path) = arguments.predictions.as_ref().filter(|path| dataset.reads(path)) {
        return Err(BadInput::at(path.display(), "--predictions would overwrite this data").into());
    }
    let policy = Policy::load(&arguments.guard, Tuning::Frozen, compute)?;
    let limit = arguments.limit.map_or(usize::MAX, usize::from);
    let run = |predictions: &mut dyn io::Write| {
        evaluate(&policy, &dataset, limit, predictions, &|| Ok(()))
    };
    let report = match &arguments.predictions {
        Some(path) => files::write_file(path, |out| run(out))?,
        None => run(&mut io::sink())?,
    };
    Ok(if arguments.json { serde_json::to_string_pretty(&report)? } else { report.to_string() })
}
