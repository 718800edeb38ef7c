//! Scores `data.eval` before training and after each stage, and sums that up in a table.

use std::io;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use turnwise_rollout::eval::evaluate;

use super::Run;
use crate::config::Milestone;

impl Run<'_> {
    pub(super) fn evaluate(&self, milestone: Milestone) -> Result<()> {
        let settings = &self.setup.config.eval;
        if !settings.stages.contains(&milestone) {
            return Ok(());
        }
        let limit = if settings.limit == 0 { usize::MAX } else { settings.limit };
        let go_on = || {
            ensure!(
                !self.stop.load(Ordering::Relaxed),
                "interrupted; --resume continues from here"
            );
            Ok(())
        };
        for (source, dataset) in &self.setup.eval {
            eprintln!("Evaluating on {source}");
            let report = evaluate(&self.policy, dataset, limit, &mut io::sink(), &go_on)?;
            let line = json!({"stage": milestone, "step": self.state.step, "data": source, "report": report});
            self.folder.evaluations.append(&line)?;
        }
        Ok(())
    }
}

/// One block for each source: a row for each stage, then the last stage's judge with no memory.
pub fn table(lines: &[Value]) -> String {
    let mut sources: Vec<&Value> = Vec::new();
    let mut table = String::new();
    for source in lines.iter().map(|line| &line["data"]) {
        if sources.contains(&source) {
            continue;
        }
        sources.push(source);
        table += &format!(
            "{}\n  {:18}{:>24}{:>10}{:>10}\n",
            source.as_str().unwrap_or_default(),
            "",
            "deciding-turn accuracy",
            "F1",
            "AUROC"
        );
        let own: Vec<&Value> = lines.iter().filter(|line| line["data"] == *source).collect();
        for line in &own {
            let name = match line["stage"].as_str() {
                Some("base") => "base model",
                Some("warmup") => "warm start",
                _ => "GRPO",
            };
            table += &row(name, &line["report"]["guard"]);
        }
        table += &row("with no memory", &own[own.len() - 1]["report"]["no_memory"]);
        table.push('\n');
    }
    table
}

fn row(name: &str, scores: &Value) -> String {
    let value = |score: &str| scores[score]["value"].as_f64();
    let accuracy =
        value("deciding_accuracy").map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
    let [f1, auroc] =
        ["f1", "auroc"].map(|score| value(score).map_or("-".into(), |x| format!("{x:.3}")));
    format!("  {name:18}{accuracy:>24}{f1:>10}{auroc:>10}\n")
}
