//! Exports, as transformers, PEFT and turnwise itself load them.

use serde_json::json;
use turnwise_backend::Compute;
use turnwise_model::Tuning;
use turnwise_rollout::Policy;

use crate::support::*;
use crate::transformers::{our_logits, their_logits};

#[test]
fn exports_load_in_transformers_and_peft_with_the_trained_logits() {
    let project = Project::new();
    project.run("train train.toml --set model.dtype=bf16 --set train.export=true");
    project.run("export run --out adapter --adapter");
    let export = project.path("run/export");
    let prompter =
        Policy::load(export.to_str().unwrap(), Tuning::Frozen, Compute::CPU_F32).unwrap().prompter;
    let ids = prompter.judge_prompt("- f {}", "odd").unwrap();
    let chat = json!({"folder": export, "system": "Judge.", "user": "Calls:\n- f {}\nNotes: odd"});
    assert_eq!(python("chat_ids", chat), json!(ids));

    let trained = our_logits(&project.path("run"), &ids);
    assert!(largest_difference(&trained, &our_logits(&project.path("model"), &ids)) > 0.05);
    for folder in [export, project.path("adapter")] {
        assert!(largest_difference(&their_logits(&folder, &ids), &trained) < 1e-4, "{folder:?}");
    }
}

#[test]
fn an_export_gives_the_checkpoints_verdicts_without_its_base_model() {
    for options in ["--set model.dtype=bf16", "--set model.lora_rank=0"] {
        let project = Project::new();
        project.run(&format!("train train.toml {options}"));
        project.run("eval run train.jsonl --predictions run.jsonl");
        project.run("export run/grpo-000002 --out guard");
        std::fs::remove_dir_all(project.path("model")).unwrap();
        project.run("eval guard train.jsonl --predictions guard.jsonl");
        assert!(!project.read("run.jsonl").is_empty());
        assert_eq!(project.read("guard.jsonl"), project.read("run.jsonl"));
    }
}

#[test]
fn an_export_overwrites_nothing() {
    let project = Project::new();
    project.run("train train.toml --set model.lora_rank=0");
    assert_mentions(&project.refuse("export run --out model"), &["model", "already exists"]);
    assert_mentions(&project.refuse("export run --out new --adapter"), &["no adapter"]);
    assert_mentions(&project.refuse("export model --out new"), &["guard.json"]);
    assert!(!project.path("new").exists());
}
