//! Runs a guard over labelled trajectories, beside three baselines.

mod report;

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use anyhow::Result;
use indicatif::ProgressBar;
pub use report::{Report, Scores};
use report::{Row, TurnResult};
use serde::Serialize;
use turnwise_backend::Ranks;
use turnwise_data::{Call, Dataset, Trajectory, provenance_denials};
use turnwise_guard::{BATCH, Decision, Guard, Verdict, WINDOW, progress_bar, replay};

use crate::{Policy, Story};

/// Stories are told of the first few trajectories, and of the first few with a mistake.
const FIRST_STORIES: usize = 2;
const MISTAKE_STORIES: usize = 6;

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

pub struct Evaluation<'a> {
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
    ) -> Result<(Report, Vec<Story>)> {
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
            let no_memory = judge_without_memory(policy, &window, self.go_on)?;
            for (trajectory, decisions) in window.iter().zip(decisions) {
                write_predictions(predictions, &trajectory.id, &decisions)?;
                let turns =
                    decisions.iter().map(|d| (&*d.memory, Some((d.verdict.risk, d.verdict.deny))));
                self.consider(Story::new(trajectory, turns), &mut stories);
                rows.push(row(trajectory, decisions, &no_memory));
            }
        }
        bar.finish_and_clear();
        let (mut all_rows, mut all_stories) = (Vec::new(), Vec::new());
        for (rows, stories) in self.ranks.gather((rows, stories))? {
            all_rows.extend(rows);
            stories.into_iter().for_each(|story| self.consider(story, &mut all_stories));
        }
        Ok((Report::new(&all_rows), all_stories))
    }

    fn consider(&self, story: Story, kept: &mut Vec<Story>) {
        let lacks_mistakes =
            kept.iter().filter(|kept| kept.has_mistake()).count() < MISTAKE_STORIES;
        if kept.len() < FIRST_STORIES
            || (story.has_mistake() && lacks_mistakes)
            || self.show.contains(&story.id)
        {
            kept.push(story);
        }
    }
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
