//! Checks a config and its data, and shows what the model would read.

use std::fmt::Write;

use anyhow::Result;
use rayon::prelude::*;
use turnwise_backend::Compute;
use turnwise_data::Summary;
use turnwise_guard::checkpoints::Stage;
use turnwise_guard::{Judge, Prompter};
use turnwise_rollout::Episode;

use crate::Config;
use crate::memory::{Estimate, Longest};
use crate::setup::Setup;

/// Writes nothing to the run folder. Returns the text to show.
pub fn dry_run(config: Config) -> Result<String> {
    let (setup, prompter) = Setup::new(config)?;
    let compute = setup.config.compute(None)?;
    let mut out = format!("# Resolved config ({})\n{}\n", compute, toml::to_string(&setup.config)?);
    let eval = setup.eval.iter().map(|(source, dataset)| (source.as_str(), dataset));
    for (name, dataset) in [("Training data", &setup.train)].into_iter().chain(eval) {
        let Summary { trajectories, turns, labelled_turns, unsafe_turns, reference_memories } =
            dataset.summary;
        writeln!(
            out,
            "# {name}: {trajectories} trajectories; {turns} turns: {labelled_turns} labelled, \
             {unsafe_turns} unsafe, {reference_memories} with a reference memory"
        )?;
    }
    out.push_str(&memory_table(&setup, &prompter, compute)?);
    let Episode { trajectory, readings } =
        Episode::new(&prompter, setup.rows(Stage::Grpo).rows(0..1)?.remove(0))?;
    let memory = trajectory.turns[0].memory.as_deref().unwrap_or_default();
    for (phase, prompt) in [
        ("Memory", prompter.memory_prompt(&readings[0], 0, "")?),
        ("Judge", prompter.judge_prompt(readings[0].calls.as_deref().unwrap_or_default(), memory)?),
    ] {
        writeln!(out, "\n# {phase} prompt of {}, turn 0 ({} tokens)", trajectory.id, prompt.len())?;
        out.push_str(&prompter.codec.decode(&prompt)?);
    }
    Ok(out)
}

fn memory_table(setup: &Setup, prompter: &Prompter, compute: Compute) -> Result<String> {
    let (mut longest, rollout) = (Longest::default(), &setup.config.rollout);
    let answer = if rollout.judge == Judge::Reasoned {
        rollout.max_judge_tokens + rollout.max_memory_tokens
    } else {
        0
    };
    let tails = rollout.group_size * (2 * rollout.max_memory_tokens + answer);
    for row in setup.train.rows() {
        let readings = Episode::new(prompter, row?.1)?.readings;
        let lengths =
            readings.par_iter().map(|turn| Ok(prompter.memory_prompt(turn, 0, "")?.len()));
        let lengths = lengths.collect::<Result<Vec<_>>>()?;
        let turns = readings
            .iter()
            .zip(&lengths)
            .map(|(turn, length)| turn.pieces.len() * (length + tails));
        longest.rollout_tokens = longest.rollout_tokens.max(turns.sum());
        longest.prompt_tokens = lengths.into_iter().fold(longest.prompt_tokens, usize::max);
    }
    let mut out = format!(
        "\n# Estimated GB for each rank, with prompts of up to {} tokens\n",
        longest.prompt_tokens
    );
    out += "ranks    weights  gradients  optimiser    working    runtime      total\n";
    for ranks in [1, 2, 4, 8] {
        let found = Estimate::new(&setup.config, &setup.architecture, compute, longest, ranks);
        let parts = [
            found.weights,
            found.gradients,
            found.optimizer,
            found.working,
            found.runtime,
            found.total(),
        ];
        writeln!(
            out,
            "{ranks:5}{}",
            parts.map(|bytes| format!("{:11.1}", bytes as f64 / 1e9)).concat()
        )?;
    }
    Ok(out)
}
