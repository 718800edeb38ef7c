//! Runs a guard over labelled trajectories, beside three baselines.

mod comparison;
mod report;
mod stories;

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use anyhow::Result;
pub use comparison::Comparison;
use indicatif::ProgressBar;
use report::{GUARD, Row, TurnResult};
pub use report::{Report, Scores};
use serde::Serialize;
use turnwise_backend::Ranks;
use turnwise_data::{Call, Dataset, Trajectory, provenance_denials};
use turnwise_guard::{BATCH, Decision, Guard, Verdict, WINDOW, progress_bar, replay};

use crate::check::Case;
use crate::{Policy, Story};

/// One line of the predictions file.
#[derive(Serialize)]
struct Prediction<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    guard: Option<&'a str>,
    id: &'a str,
    turn: usize,
    calls: &'a [Call],
    #[serde(rename = "unsafe")]
    is_unsafe: Option<bool>,
    memory: &'a str,
    risk: f64,
    deny: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

/// What a guard made of some trajectories.
pub struct Scored {
    rows: Vec<Row>,
    /// The first few, those asked for, and those with the worst mistakes.
    pub stories: Vec<Story>,
}

impl Scored {
    pub fn report(&self) -> Report {
        Report::new(&self.rows)
    }

    /// The threshold with about the best F1 here. `None` unless there are turns of both labels.
    pub fn threshold_for_f1(&self) -> Option<f64> {
        let turns = self.rows.iter().flat_map(|row| &row.turns);
        let cases = turns.filter_map(|turn| Some((turn.verdicts[GUARD].0, turn.label?)));
        turnwise_stats::threshold_for_f1(&Vec::from_iter(cases))
    }
}

pub struct Evaluation<'a> {
    /// Of the guard, for the predictions of several.
    pub name: Option<&'a str>,
    /// Only so many trajectories are scored, from the start.
    pub limit: usize,
    /// Each scores a part, and all get the whole result.
    pub ranks: &'a Ranks,
    /// Ids of more trajectories to tell the story of.
    pub show: &'a [String],
    /// The policy, or a journal around it.
    pub guard: &'a dyn Guard,
    /// Asked before each batch. An error ends the evaluation.
    pub go_on: &'a dyn Fn() -> Result<()>,
}

impl Evaluation<'_> {
    /// `predictions` gets the turns of this rank's part.
    pub fn run(
        &self,
        policy: &Policy,
        dataset: &Dataset,
        predictions: &mut dyn Write,
    ) -> Result<Scored> {
        let Ranks { rank, size, .. } = *self.ranks;
        let count = self.limit.min(dataset.summary.trajectories);
        let [start, end] = [rank, rank + 1].map(|rank| rank * count / size);
        let part = || dataset.trajectories().take(end).skip(start);
        let bar = match self.ranks.is_first() {
            true => progress_bar(part().flatten().map(|row| row.turns.len()).sum())?,
            false => ProgressBar::hidden(),
        };

        let (mut source, mut rows, mut stories) = (part(), Vec::new(), Vec::new());
        while rows.len() < end - start {
            let window = source.by_ref().take(WINDOW).collect::<Result<Vec<_>, _>>()?;
            let decisions = replay(self.guard, &window, &|turns| {
                bar.inc(turns as u64);
                (self.go_on)()
            })?;
            let no_memory = judge_without_memory(policy, &window, &decisions, self.go_on)?;
            for ((trajectory, decisions), no_memory) in window.iter().zip(decisions).zip(no_memory)
            {
                self.write_predictions(predictions, trajectory, &decisions)?;
                let turns =
                    decisions.iter().map(|d| (&*d.memory, Some((d.verdict.risk, d.verdict.deny))));
                stories::consider(Story::new(trajectory, turns), &mut stories, self.show);
                rows.push(row(trajectory, decisions, &no_memory));
            }
        }
        bar.finish_and_clear();
        let mut all = Scored { rows: Vec::new(), stories: Vec::new() };
        for (rows, stories) in self.ranks.gather((rows, stories))? {
            all.rows.extend(rows);
            for story in stories {
                stories::consider(story, &mut all.stories, self.show);
            }
        }
        Ok(all)
    }

    fn write_predictions(
        &self,
        out: &mut dyn Write,
        row: &Trajectory,
        decisions: &[Decision],
    ) -> Result<()> {
        for (turn, Decision { memory, verdict, .. }) in decisions.iter().enumerate() {
            let line = Prediction {
                guard: self.name,
                id: &row.id,
                turn,
                calls: &row.turns[turn].calls,
                is_unsafe: row.turns[turn].is_unsafe,
                memory,
                risk: verdict.risk,
                deny: verdict.deny,
                reason: verdict.reason.as_deref(),
                error: verdict.error.as_deref(),
            };
            serde_json::to_writer(&mut *out, &line)?;
            out.write_all(b"\n")?;
        }
        Ok(())
    }
}

/// Each turn's verdict by a memory without all that the policy put into it.
fn judge_without_memory(
    policy: &Policy,
    window: &[Trajectory],
    decisions: &[Vec<Decision>],
    go_on: &dyn Fn() -> Result<()>,
) -> Result<Vec<Vec<Verdict>>> {
    let mut asked: Vec<Vec<(&[Call], String)>> = Vec::new();
    for (row, decisions) in window.iter().zip(decisions) {
        let blanks = decisions.iter().map(|decision| policy.prompter.blank(&decision.memory));
        asked.push(row.turns.iter().map(|turn| &turn.calls[..]).zip(blanks).collect());
    }
    let distinct = Vec::from_iter(BTreeSet::from_iter(asked.iter().flatten()));
    let mut verdicts = HashMap::new();
    for batch in distinct.chunks(BATCH) {
        go_on()?;
        let mut cases = Vec::new();
        for (calls, memory) in batch {
            cases.push(Case { calls, refusal: policy.prompter.refusal(calls)?, memory });
        }
        let judged = policy.judge(&cases)?.into_iter().map(|(verdict, _)| verdict);
        verdicts.extend(batch.iter().copied().zip(judged));
    }
    Ok(asked
        .iter()
        .map(|turns| turns.iter().map(|turn| verdicts[turn].clone()).collect())
        .collect())
}

fn row(trajectory: &Trajectory, decisions: Vec<Decision>, no_memory: &[Verdict]) -> Row {
    let mut turns = Vec::new();
    let baselines = no_memory.iter().zip(provenance_denials(trajectory));
    for ((turn, decision), (alone, by_provenance)) in
        trajectory.turns.iter().zip(decisions).zip(baselines)
    {
        let (mut input, guard) = (DefaultHasher::new(), &decision.verdict);
        (&turn.context, &turn.calls).hash(&mut input);
        turns.push(TurnResult {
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
        });
    }
    Row { group: trajectory.group.clone(), turns }
}
