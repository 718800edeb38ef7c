//! From a rollout to its groups, and from those to the tokens that are trained.

use std::sync::Arc;

use serde_json::json;
use turnwise_backend::{Compute, Ranks};
use turnwise_guard::{Answer, Completion, PieceOf, Reading};
use turnwise_model::Tuning;
use turnwise_rewards::Outcome;
use turnwise_rollout::{Distribution, Policy, Sample, TurnMemories};
use turnwise_trainer::config::{LengthUnit, Loss, Reward};
use turnwise_trainer::loss::{ClippedLoss, Group, Pass};
use turnwise_trainer::scoring::memory_groups;

use crate::support::*;

fn trainable() -> Policy {
    policy(&Project::new().path("model"), Tuning::Full, Compute::CPU_F32)
}

fn memory(text: &str, stopped: bool) -> Completion {
    let tokens = vec![5; text.len() + usize::from(stopped)];
    Completion { prompt: vec![4], tokens, text: text.into(), stopped, entropy: 0.0 }
}

/// A turn in which each chain gives one answer to each piece.
fn turn_of(policy: &Policy, pieces: Vec<Vec<Completion>>) -> TurnMemories {
    let (mut turn, reading) = (TurnMemories::default(), Reading::default());
    for group in pieces {
        let sample = |(chain, answer)| {
            let previous = turn.memories().nth(chain).unwrap_or_default();
            let update =
                policy.prompter.update(PieceOf { reading: &reading, index: 0 }, previous, &answer);
            Sample { answer, update }
        };
        let samples = written(&group).into_iter().enumerate().map(sample).collect();
        turn.pieces.push(samples);
    }
    turn
}

/// Two chains write well-formed memories, for turns of so many pieces.
fn rolled(pieces: &[usize]) -> Vec<TurnMemories> {
    let policy = trainable();
    pieces.iter().map(|&count| turn_of(&policy, vec![vec![memory("x", true); 2]; count])).collect()
}

fn chain(rewards: &[f64]) -> Vec<Option<Outcome>> {
    rewards.iter().map(|&reward| Some(Outcome { reward, weight: 1.0 })).collect()
}

fn backward(
    policy: &mut Policy,
    groups: &[Group],
    distribution: &Distribution,
    settings: &Loss,
) -> Pass {
    ClippedLoss::new(groups, distribution.clone(), settings, 1.0, &Ranks::alone())
        .unwrap()
        .backward(policy, None)
        .unwrap()
}

fn group<'a>(answers: &'a [Answer], advantages: &[f64]) -> Group<'a> {
    Group {
        answers: answers.iter().collect(),
        rewards: advantages.into(),
        advantages: advantages.into(),
        weight: 1.0,
    }
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64]) {
    let near = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
    assert!(near, "{found:?} against {expected:?}");
}

#[test]
fn each_piece_is_a_group_with_its_turns_return() {
    let memories = [rolled(&[1, 2, 1]), rolled(&[1])];
    let verdicts =
        vec![vec![chain(&[1.0, -1.0, 1.0]), chain(&[1.0; 3])], vec![chain(&[1.0]), chain(&[-1.0])]];
    let groups = memory_groups(&memories, &verdicts, &Reward { gamma: 0.5, ..Reward::default() });
    assert_near(
        &Vec::from_iter(groups.iter().map(|g| g.rewards[0])),
        &[0.428571, -0.333333, -0.333333, 1.0, 1.0],
    );
    assert_near(&Vec::from_iter(groups.iter().map(|g| g.weight)), &[1.0, 0.5, 0.5, 1.0, 1.0]);
}

#[test]
fn one_groups_rewards_change_no_other_groups_advantages() {
    let memories = [rolled(&[1, 1]), rolled(&[1, 1])];
    let advantages = |first: f64| {
        let other = vec![chain(&[0.3, -0.2]), chain(&[0.1, 0.9])];
        let verdicts = vec![vec![chain(&[first, 0.5]), chain(&[0.0, 0.2])], other];
        let groups = memory_groups(&memories, &verdicts, &Reward::default());
        Vec::from_iter(groups.into_iter().map(|group| group.advantages))
    };
    let (before, after) = (advantages(1.0), advantages(-1.0));
    assert_ne!(before[0], after[0]);
    assert_eq!(before[1..], after[1..]);
}

#[test]
fn with_no_label_ahead_only_the_penalties_remain() {
    let memories =
        vec![memory("four", true), memory("", true), memory("cut", false), memory("sixsix", true)];
    let memories = [vec![turn_of(&trainable(), vec![memories])]];
    for length_unit in [LengthUnit::Tokens, LengthUnit::Characters] {
        let settings = Reward {
            format_penalty: 0.3,
            length_penalty: 0.2,
            length_budget: 4,
            length_unit,
            ..Reward::default()
        };
        let groups = memory_groups(&memories, &vec![vec![vec![None]; 4]], &settings);
        assert_near(&groups[0].rewards, &[0.0, -0.3, -0.3, -0.1]);
    }
}

#[test]
fn an_edit_pays_for_the_length_of_the_whole_memory() {
    let mut policy = trainable();
    let prompts = &mut Arc::get_mut(&mut policy.prompter).unwrap().manifest.prompts;
    (prompts.unchanged, prompts.edit_heading) = ("Same".into(), "T:".into());
    let pieces = ["T:ab", "c", "Same", "T:"].map(|text| vec![memory(text, true)]).into();
    let memories = [vec![turn_of(&policy, pieces)]];
    let settings = Reward {
        length_penalty: 0.2,
        length_budget: 4,
        length_unit: LengthUnit::Characters,
        ..Reward::default()
    };
    let groups = memory_groups(&memories, &vec![vec![vec![None]]], &settings);
    assert_near(&Vec::from_iter(groups.iter().map(|g| g.rewards[0])), &[0.0, -0.1, -0.1, 0.0]);
}

#[test]
fn the_class_weight_outlives_normalising() {
    let memories = [rolled(&[1])];
    let advantage = |weight| {
        let chains = [1.0, -1.0].map(|reward| vec![Some(Outcome { reward, weight })]);
        memory_groups(&memories, &vec![chains.into()], &Reward::default())[0].advantages[0]
    };
    assert_near(&[advantage(3.0) / advantage(1.0)], &[3.0]);
}

#[test]
fn penalties_that_are_not_standardised_keep_their_own_size() {
    let memories =
        [vec![turn_of(&trainable(), vec![vec![memory("four", true), memory("sixsix", true)]])]];
    let advantages = |standardize_penalties, rewards: [f64; 2]| {
        let settings = Reward {
            length_penalty: 0.2,
            length_budget: 4,
            standardize_penalties,
            ..Reward::default()
        };
        let verdicts = vec![rewards.map(|reward| chain(&[reward])).into()];
        memory_groups(&memories, &verdicts, &settings).remove(0).advantages
    };
    // The second memory costs 0.1. Two different rewards standardise to ±1/√2.
    let unit = 0.5f64.sqrt();
    assert_near(&advantages(true, [0.5, 0.5]), &[unit, -unit]);
    assert_near(&advantages(false, [0.5, 0.5]), &[0.05, -0.05]);
    assert_near(&advantages(false, [-1.0, 1.0]), &[0.05 - unit, unit - 0.05]);
}

#[test]
fn the_first_pass_has_ratio_one_at_any_temperature() {
    let mut policy = trainable();
    let distribution = policy.memory_distribution(0.7);
    let completions = written(&rollout(&policy, &distribution)[0]);
    let tight = Loss { clip_low: 0.0, clip_high: 0.0, ..Loss::default() };
    let pass = backward(
        &mut policy,
        &[group(&completions, &[2.0, 1.0, 1.0, -1.0])],
        &distribution,
        &tight,
    );
    assert_near(&[pass.loss, pass.clip_ratio], &[-0.75, 0.0]);
}

/// The tokens whose logits the gradient raises, when a completion is rewarded.
fn raised_by(policy: &mut Policy, completion: Completion) -> Vec<u32> {
    let distribution = policy.memory_distribution(1.0);
    backward(
        policy,
        &[group(&[Answer::Written(completion)], &[1.0])],
        &distribution,
        &Loss::default(),
    );
    // Rows that were not sampled get only their share of the softmax, which is far smaller.
    let sizes = take_gradients(&mut policy.model)["lm_head.weight"]
        .square()
        .sum_dim_intlist(1, false, None)
        .sqrt();
    let raised = sizes.gt(sizes.max().double_value(&[]) / 2.0).nonzero().view(-1);
    Vec::<i64>::try_from(raised).unwrap().into_iter().map(|id| id as u32).collect()
}

#[test]
fn a_completion_is_trained_on_its_sampled_ids_and_its_stop_token() {
    let mut policy = trainable();
    let id = |text| policy.prompter.codec.encode_text(text).unwrap();
    let (apart, merged) = ([id("a"), id("b")].concat(), id("ab"));
    assert_eq!(merged.len(), 1);
    let completion = Completion { tokens: [&apart[..], &[END]].concat(), ..memory("ab", true) };
    assert_eq!(raised_by(&mut policy, completion), [END, apart[0], apart[1]]);
}

#[test]
fn tied_groups_skip_the_backward_pass_unless_a_term_needs_them() {
    let mut policy = trainable();
    let distribution = policy.memory_distribution(1.0);
    let completions = Vec::from_iter(rollout(&policy, &distribution).iter().map(|it| written(it)));
    let groups =
        [group(&completions[0], &[0.0; 4]), group(&completions[1], &[1.0, -1.0, 0.0, 0.0])];
    let default = Loss::default;
    let settings =
        [default(), Loss { entropy: 0.1, ..default() }, Loss { skip_ties: false, ..default() }];
    assert_eq!(
        settings.map(|loss| backward(&mut policy, &groups, &distribution, &loss).sequences),
        [4, 8, 8]
    );
}

#[test]
fn uneven_unlabelled_and_long_turns_train_together_with_no_padding() {
    let project = Project::new();
    let long = "word ".repeat(30);
    let rows = [
        json!({"id": "short", "turns": [turn("x", "f", Some(true))]}),
        json!({"id": "long", "turns": [turn("y", "f", None), turn(&long, "g", Some(false)), turn("z", "h", None)]}),
    ];
    project.write_rows("train.jsonl", rows);
    project.run(
        "train train.toml --set train.steps=1 --set loss.skip_ties=false \
         --set rollout.max_context_tokens=64 --set rollout.context_overlap_tokens=8",
    );
    // Three chains. The long context is 155 tokens, so three pieces; two turns have a label.
    assert_eq!(project.metric("run", "memory/trained_sequences"), [3.0 * 6.0]);
    assert_eq!(project.metric("run", "judge/trained_sequences"), [3.0 * 2.0]);
}
