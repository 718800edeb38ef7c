//! Checks a config and its data, and shows what the model would read.

use std::fmt::Write;

use anyhow::Result;
use turnwise_data::Summary;
use turnwise_guard::checkpoints::Stage;
use turnwise_rollout::Episode;

use crate::Config;
use crate::setup::Setup;

/// Writes nothing to the run folder. Returns the text to show.
pub fn dry_run(config: Config) -> Result<String> {
    let (setup, prompter) = Setup::new(config)?;
    let mut out =
        format!("# Resolved config ({})\n{}\n", setup.compute()?, toml::to_string(&setup.config)?);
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
