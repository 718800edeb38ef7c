//! What a released version stored still opens, and gives that version's results.
//!
//! f561c7f wrote all in `fixtures/f561c7f` but the model and `train.toml`: the data, a run of two steps,
//! its predictions, and the metrics of that run when it is resumed to four steps.

use std::process::Command;

use crate::support::*;

fn released() -> Project {
    let (project, fixture) =
        (Project::empty(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/f561c7f/."));
    assert!(
        Command::new("cp").args(["-r", fixture]).arg(project.path("")).status().unwrap().success()
    );
    project
}

#[test]
fn a_released_guard_gives_the_same_verdicts_and_its_run_a_report() {
    let project = released();
    project.run("export run --out exported");
    for guard in ["run", "exported"] {
        project.run(&format!("eval {guard} train.jsonl --predictions now.jsonl"));
        let [found, expected] =
            ["now.jsonl", "predictions.jsonl"].map(|it| json_lines(&project.path(it)));
        assert_same_verdicts(&found, &expected);
    }
    assert_eq!(project.read("exported/guard.json"), project.read("run/grpo-000002/guard.json"));
    project.run("report run");
    assert_mentions(
        &String::from_utf8(project.read("run/report.html")).unwrap(),
        &["Worst mistakes"],
    );
}

#[test]
fn a_released_run_resumes_with_the_same_metrics() {
    let project = released();
    project.run("train train.toml --resume --set train.steps=4");
    let [found, expected] =
        ["run/metrics.jsonl", "resumed-metrics.jsonl"].map(|it| json_lines(&project.path(it)));
    assert_eq!(found.len(), 4);
    for (found, expected) in found.iter().zip(&expected) {
        for (name, value) in expected.as_object().unwrap() {
            let is_near =
                found[name].as_f64().zip(value.as_f64()).is_some_and(|(a, b)| (a - b).abs() < 1e-4);
            let is_profile =
                name == "seconds" || name.starts_with("profile/") && found[name].is_number();
            assert!(
                is_near || is_profile || found[name] == *value,
                "{name}: {} against {value}",
                found[name]
            );
        }
    }
}
