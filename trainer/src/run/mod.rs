//! A whole run: the warm start, then GRPO, with checkpoints and evaluations between the steps.

mod checkpoint;
mod evaluations;
mod folder;
mod progress;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use checkpoint::State;
use folder::RunFolder;
use progress::Progress;
use rayon::prelude::*;
use tch::Tensor;
use turnwise_data::{Key, files};
use turnwise_guard::Prompter;
use turnwise_guard::checkpoints::{self, Stage};
use turnwise_rollout::{Episode, Policy};

use crate::config::Milestone;
use crate::grpo::Step;
use crate::setup::Setup;
use crate::{AdamW, Config};

/// After this many steps in a row with a loss or gradient that is not finite, the run gives up.
const MAX_SKIPPED: usize = 5;

struct Run<'a> {
    setup: &'a Setup,
    folder: RunFolder,
    policy: Policy,
    optimizer: AdamW,
    /// The parameters as they were when GRPO began, if the KL term is on.
    reference: Option<Vec<Tensor>>,
    state: State,
    stop: &'a AtomicBool,
}

/// Trains, and returns a summary to show. Once `stop` is set, it saves and returns an error.
pub fn train(config: Config, resume: bool, stop: &AtomicBool) -> Result<String> {
    if !resume {
        folder::refuse_existing(&config.output)?;
    }
    let (setup, prompter) = Setup::new(config)?;
    let config = &setup.config;
    let policy = setup.load_policy(prompter)?;
    let folder = RunFolder::open(&config.output, resume)?;
    let optimizer = AdamW::new(&config.train, &policy.model.parameters);
    let mut run = Run {
        setup: &setup,
        folder,
        policy,
        optimizer,
        reference: None,
        state: State::new(&setup),
        stop,
    };
    eprintln!("Training {} on {}", config.model.name, run.policy.model.decoder.compute);

    let resumed = checkpoints::newest(&config.output)?;
    if let Some(checkpoint) = &resumed {
        run.restore(checkpoint)?;
    }
    run.folder.start(config, run.state.log_bytes)?;
    if resumed.is_none() {
        run.evaluate(Milestone::Base)?;
    }
    if run.state.stage == Stage::Warmup {
        run.stage(config.warmup.steps, config.warmup.trajectories_per_step)?;
        if config.warmup.steps > 0 {
            run.evaluate(Milestone::Warmup)?;
        }
        run.begin_grpo();
    }
    run.stage(config.train.steps, config.train.trajectories_per_step)?;
    if config.train.steps > 0 {
        run.evaluate(Milestone::Grpo)?;
    } else if config.warmup.steps == 0 {
        run.save()?;
    }

    let Run { folder, policy, optimizer, reference, .. } = run;
    drop((policy, optimizer, reference));
    let mut summary = evaluations::table(&folder.evaluations.read()?);
    summary += &format!("Run: {}", config.output.display());
    if config.train.export {
        let out = config.output.join(folder::EXPORT);
        if out.exists() {
            files::remove_folder(&out)?;
        }
        turnwise_rollout::export(&config.output.to_string_lossy(), &out, false)?;
        summary += &format!("\nExport: {}", out.display());
    }
    Ok(summary)
}

impl Run<'_> {
    fn begin_grpo(&mut self) {
        let (config, parameters) = (&self.setup.config, &self.policy.model.parameters);
        (self.state.stage, self.state.step) = (Stage::Grpo, 0);
        // The warm start's moments belong to another loss, of another scale.
        self.optimizer = AdamW::new(&config.train, parameters);
        self.reference =
            (config.loss.kl > 0.0).then(|| parameters.iter().map(|p| p.value().copy()).collect());
    }

    /// Runs what is left of the current stage.
    fn stage(&mut self, steps: usize, batch_size: usize) -> Result<()> {
        let (setup, State { stage, step: done, .. }) = (self.setup, &self.state);
        let (stage, done, config) = (*stage, *done, &setup.config);
        let (peak, schedule_steps) = match stage {
            Stage::Warmup => (config.warmup.learning_rate, steps),
            Stage::Grpo => (config.train.learning_rate, self.state.schedule_steps),
        };
        let reference =
            self.reference.as_ref().map(|values| self.policy.model.decoder_with(values));
        let progress = Progress::new(stage, done, steps)?;
        let prompter = Arc::clone(&self.policy.prompter);
        thread::scope(|scope| {
            let (sender, batches) = mpsc::sync_channel(1);
            scope.spawn(move || {
                let mut rows = setup.rows(stage);
                let batch = |step| {
                    prepare(&prompter, rows.rows(step * batch_size..(step + 1) * batch_size)?)
                };
                // Sending fails when training has ended early.
                let _ = (done..steps).map(batch).try_for_each(|batch| sender.send(batch));
            });
            for step in done + 1..=steps {
                let started = Instant::now();
                let batch = batches.recv()??;
                let learning_rate = peak * config.train.learning_rate_share(step, schedule_steps);
                let work = Step {
                    config,
                    policy: &mut self.policy,
                    optimizer: &mut self.optimizer,
                    reference: reference.as_ref(),
                    learning_rate,
                    key: Key::new(config.seed).named("rollout").with(step),
                };
                let mut metrics = match stage {
                    Stage::Warmup => work.warm_start(&batch)?,
                    Stage::Grpo => work.grpo(&batch)?,
                };
                metrics.set("learning_rate", learning_rate);
                metrics.set("seconds", started.elapsed().as_secs_f64());
                progress.advance(&metrics);
                self.state.step = step;
                self.state.skipped_in_a_row =
                    if metrics.applied { 0 } else { self.state.skipped_in_a_row + 1 };
                self.folder.record(stage, step, metrics)?;
                self.after_step(steps)?;
            }
            Ok(())
        })
    }

    fn after_step(&mut self, steps: usize) -> Result<()> {
        let State { stage, step, skipped_in_a_row, .. } = self.state;
        ensure!(
            skipped_in_a_row < MAX_SKIPPED,
            "the loss or gradient was not finite for {MAX_SKIPPED} steps in a row, up to {stage} \
             step {step}; none reached the weights. Try a lower learning rate, or f32"
        );
        let stopping = self.stop.load(Ordering::Relaxed);
        if stopping
            || step == steps
            || step.is_multiple_of(self.setup.config.train.checkpoint_every)
        {
            self.save()?;
        }
        if stopping {
            bail!("interrupted; {stage} step {step} is saved, and --resume continues from it");
        }
        Ok(())
    }
}

fn prepare(prompter: &Prompter, rows: Vec<turnwise_data::Trajectory>) -> Result<Vec<Episode>> {
    rows.into_par_iter().map(|row| Episode::new(prompter, row)).collect()
}
