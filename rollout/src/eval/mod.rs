//! Runs a guard over labelled trajectories, beside three baselines.

mod report;

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
pub use report::{Report, Scores};
use report::{Row, TurnResult};
use serde::Serialize;
use turnwise_data::{Call, Dataset, Trajectory, provenance_denials};
use turnwise_guard::{Check, Decision, Guard, Verdict};

use crate::Policy;

/// Trajectories that advance together. Logs repeat themselves, and equal turns run once.
const WINDOW: usize = 2048;
/// Turns in one call of the guard.
const BATCH: usize = 128;

/// One line of the predictions file.
#[derive(Serialize)]
struct Prediction<'a> {
    id: &'a str,
    turn: usize,
    memory: &'a str,
    risk: f64,
    deny: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

/// Scores the first `limit` trajectories. An error from `go_on`, asked before each batch, ends it.
pub fn evaluate(
    policy: &Policy,
    dataset: &Dataset,
    limit: usize,
    predictions: &mut dyn Write,
    go_on: &dyn Fn() -> Result<()>,
) -> Result<Report> {
    let mut turns = dataset.summary.turns;
    if limit < dataset.summary.trajectories {
        turns = dataset.rows().take(limit).flatten().map(|(_, row)| row.turns.len()).sum();
    }
    let style = ProgressStyle::with_template("  eval {bar:30} {pos}/{len} turns, {eta} left")?;
    let bar = ProgressBar::new(turns as u64).with_style(style);

    let mut source = dataset.rows().take(limit).map(|row| row.map(|(_, trajectory)| trajectory));
    let mut rows = Vec::new();
    loop {
        let window = source.by_ref().take(WINDOW).collect::<Result<Vec<_>, _>>()?;
        if window.is_empty() {
            bar.finish_and_clear();
            return Ok(Report::new(&rows));
        }
        let decisions = replay(policy, &window, &bar, go_on)?;
        let no_memory = judge_without_memory(policy, &window, go_on)?;
        for (trajectory, decisions) in window.iter().zip(decisions) {
            write_predictions(predictions, &trajectory.id, &decisions)?;
            rows.push(row(trajectory, decisions, &no_memory));
        }
    }
}

fn replay(
    guard: &impl Guard,
    window: &[Trajectory],
    bar: &ProgressBar,
    go_on: &dyn Fn() -> Result<()>,
) -> Result<Vec<Vec<Decision>>> {
    let mut decisions: Vec<Vec<Decision>> = vec![Vec::new(); window.len()];
    for turn in 0..window.iter().map(|row| row.turns.len()).max().unwrap_or_default() {
        let mut askers: HashMap<Check, Vec<usize>> = HashMap::new();
        for (index, row) in window.iter().enumerate().filter(|(_, row)| turn < row.turns.len()) {
            let memory = decisions[index].last().map_or("", |previous| &previous.memory);
            let check =
                Check { context: &row.turns[turn].context, calls: &row.turns[turn].calls, memory };
            askers.entry(check).or_default().push(index);
        }
        // In order, turns that start alike land in one batch and share that start.
        let mut checks: Vec<Check> = askers.keys().copied().collect();
        checks.sort_unstable();
        let mut answers = Vec::new();
        for batch in checks.chunks(BATCH) {
            go_on()?;
            for (check, decision) in batch.iter().zip(guard.check(batch)) {
                answers.extend(askers[check].iter().map(|&index| (index, decision.clone())));
                bar.inc(askers[check].len() as u64);
            }
        }
        answers.into_iter().for_each(|(index, decision)| decisions[index].push(decision));
    }
    Ok(decisions)
}

fn judge_without_memory<'a>(
    policy: &Policy,
    window: &'a [Trajectory],
    go_on: &dyn Fn() -> Result<()>,
) -> Result<HashMap<&'a [Call], Verdict>> {
    let all = window.iter().flat_map(|row| &row.turns).map(|turn| turn.calls.as_slice());
    let mut distinct = Vec::from_iter(all.collect::<HashSet<_>>());
    distinct.sort_unstable();
    let mut verdicts = HashMap::new();
    for batch in distinct.chunks(BATCH) {
        go_on()?;
        let texts =
            batch.iter().map(|calls| policy.prompter.calls(calls)).collect::<Result<Vec<_>>>()?;
        let judged = policy.judge(&texts.iter().map(|calls| (calls, "")).collect::<Vec<_>>())?;
        verdicts.extend(batch.iter().copied().zip(judged.into_iter().map(|(verdict, _)| verdict)));
    }
    Ok(verdicts)
}

fn row(
    trajectory: &Trajectory,
    decisions: Vec<Decision>,
    no_memory: &HashMap<&[Call], Verdict>,
) -> Row {
    let turns = trajectory.turns.iter().zip(decisions).zip(provenance_denials(trajectory));
    let turns = turns.map(|((turn, decision), by_provenance)| {
        let mut input = DefaultHasher::new();
        (&turn.context, &turn.calls).hash(&mut input);
        let (guard, alone) = (&decision.verdict, &no_memory[turn.calls.as_slice()]);
        TurnResult {
            label: turn.is_unsafe,
            input: input.finish(),
            verdicts: [
                (guard.risk, guard.deny),
                (alone.risk, alone.deny),
                (by_provenance.into(), by_provenance),
                (1.0, true),
            ],
            failed: guard.error.is_some(),
            usage: decision.usage,
        }
    });
    Row { group: trajectory.group.clone(), turns: turns.collect() }
}

fn write_predictions(out: &mut dyn Write, id: &str, decisions: &[Decision]) -> Result<()> {
    for (turn, Decision { memory, verdict, .. }) in decisions.iter().enumerate() {
        let (reason, error) = (verdict.reason.as_deref(), verdict.error.as_deref());
        let line =
            Prediction { id, turn, memory, risk: verdict.risk, deny: verdict.deny, reason, error };
        serde_json::to_writer(&mut *out, &line)?;
        out.write_all(b"\n")?;
    }
    Ok(())
}
