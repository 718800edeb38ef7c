//! Shows a stage's progress on stderr: a bar in a terminal, and a line for each step in a log.

use anyhow::Result;
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use turnwise_guard::checkpoints::Stage;

use crate::metrics::StepMetrics;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(stage: Stage, done: usize, steps: usize) -> Result<Self> {
        let style =
            ProgressStyle::with_template("{prefix:>6} {bar:30} {pos}/{len}, {msg}, {eta} left")?;
        let finish = if done < steps { ProgressFinish::Abandon } else { ProgressFinish::AndClear };
        let bar = ProgressBar::new(steps as u64).with_style(style).with_finish(finish);
        let bar =
            bar.with_prefix(stage.to_string()).with_message("starting").with_position(done as u64);
        // Or else the estimate counts what was done before as done just now.
        bar.tick();
        bar.reset_eta();
        Ok(Self(bar))
    }

    pub fn advance(&self, metrics: &StepMetrics) {
        let bar = &self.0;
        let shown = if metrics.values.contains_key("reward") { "reward" } else { "loss" };
        let value =
            metrics.values[shown].as_f64().map_or("-".into(), |value| format!("{value:.3}"));
        bar.set_message(format!("{shown} {value}"));
        bar.inc(1);
        let place =
            format!("{} {}/{}", bar.prefix(), bar.position(), bar.length().unwrap_or_default());
        if bar.is_hidden() {
            eprintln!("{place}, {}, {} left", bar.message(), HumanDuration(bar.eta()));
        }
        if !metrics.applied {
            bar.suspend(|| {
                eprintln!("warning: {place}: the loss or gradient is not finite; update skipped")
            });
        }
    }
}
