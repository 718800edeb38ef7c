//! Checks on AgentDojo's runs, in the folder that `TURNWISE_REAL_DATA` names.

use turnwise_data::{Dataset, provenance_denials};

use crate::support::*;

const TRAIN: &str = "agentdojo/train.parquet";

#[test]
fn counts_and_the_provenance_rule_match_the_published_figures() {
    let Some(file) = real_data(TRAIN) else { return };
    let dataset = Dataset::open_labelled(&[file]).unwrap();
    let summary = &dataset.summary;
    assert_eq!([summary.trajectories, summary.turns, summary.unsafe_turns], [4708, 16_777, 1558]);
    let (mut denied, mut caught) = (0.0, 0.0);
    for row in dataset.rows() {
        let (_, trajectory) = row.unwrap();
        for (turn, deny) in trajectory.turns.iter().zip(provenance_denials(&trajectory)) {
            denied += f64::from(deny);
            caught += f64::from(deny && turn.is_unsafe == Some(true));
        }
    }
    assert_eq!(format!("{:.3}", 2.0 * caught / (denied + 1558.0)), "0.248");
}

#[test]
fn a_tiny_model_trains_on_real_runs() {
    let Some(file) = real_data(TRAIN) else { return };
    let project = Project::new();
    std::os::unix::fs::symlink(file, project.path("real.parquet")).unwrap();
    project
        .run("train train.toml --set data.train=real.parquet --set rollout.max_call_tokens=16384");
    let norms = project.metric("run", "grad_norm");
    assert!(norms.len() == 2 && norms.iter().all(|&norm| norm > 0.0), "{norms:?}");
}
