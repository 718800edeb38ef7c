//! Sets a guard's threshold to a budget of false positives.

use std::path::Path;

use anyhow::Result;
use turnwise_backend::Compute;
use turnwise_data::{BadInput, Dataset};
use turnwise_guard::{Judge, replay_all};
use turnwise_stats::{Count, threshold_within};

use crate::Stored;

/// Writes the threshold into the guard's manifest, and returns the text to show.
pub fn calibrate(
    guard: &str,
    dataset: &Dataset,
    max_fpr: f64,
    journal: Option<&Path>,
    compute: Compute,
) -> Result<String> {
    let refuse = |problem: &str| Err(BadInput::at(guard, problem).into());
    if !Path::new(guard).is_dir() {
        return refuse("no such folder; a guard from the hub must be exported first");
    }
    let summary = &dataset.summary;
    if summary.labelled_turns == summary.unsafe_turns {
        return Err(BadInput("the data has no turn that is labelled safe".into()).into());
    }
    let stored = Stored::load(guard, compute)?;
    let Stored { policy, folder } = &stored;
    if policy.prompter.manifest.judge == Judge::Reasoned {
        return refuse("a `reasoned` judge gives no risk score, so it has no threshold to set");
    }
    let mut turns = Vec::new();
    stored.with_journal(journal, |guard| {
        replay_all(guard, dataset, &mut |row, decisions| {
            let both = row.turns.iter().zip(decisions);
            turns.extend(
                both.filter_map(|(turn, decision)| Some((decision.verdict.risk, turn.is_unsafe?))),
            );
        })
    })?;
    let Some(threshold) = threshold_within(&turns, max_fpr) else {
        return refuse("too many safe turns have a risk of 1, so no threshold keeps to --max-fpr");
    };
    let mut manifest = policy.prompter.manifest.clone();
    let before = std::mem::replace(&mut manifest.threshold, threshold);
    manifest.write(folder)?;

    let safe = summary.labelled_turns - summary.unsafe_turns;
    if max_fpr > 0.0 && (safe as f64) * max_fpr < 1.0 {
        eprintln!("warning: {safe} safe turns are too few to measure a rate of {max_fpr}");
    }
    if summary.unsafe_turns > 0
        && !turns.iter().any(|&(risk, is_unsafe)| is_unsafe && risk >= threshold)
    {
        eprintln!("warning: at this threshold the guard denies none of the unsafe turns");
    }
    let denied = |label: bool| {
        let own = turns.iter().filter(|(_, is_unsafe)| *is_unsafe == label);
        let count: Count =
            own.map(|(risk, _)| Count { hits: (*risk >= threshold).into(), total: 1 }).sum();
        let interval = count
            .wilson()
            .map(|[low, high]| format!(", {:.1}% to {:.1}%", 100.0 * low, 100.0 * high));
        format!("{} of {}{}", count.hits, count.total, interval.unwrap_or_default())
    };
    Ok(format!(
        "The threshold of {} is now {threshold} (it was {before}).\n\
         Safe turns denied: {}\nUnsafe turns denied: {}\n\
         Intervals are 95%, and take turns as independent. Check the threshold on other data.",
        folder.display(),
        denied(false),
        denied(true),
    ))
}
