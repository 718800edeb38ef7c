//! Rewards and advantages for a rollout's groups.

use turnwise_rewards::{Outcome, Penalties, Scale, advantages, discounted_return};
use turnwise_rollout::{Completion, Memories, Policy};

use crate::config::{LengthUnit, Reward};
use crate::judging::Verdicts;
use crate::loss::Group;

/// A memory is paid for the verdicts of its own chain, from its turn on.
pub fn memory_groups<'a>(
    policy: &Policy,
    written: &'a [Memories],
    verdicts: &Verdicts,
    settings: &Reward,
) -> Vec<Group<'a>> {
    // To keep a long memory costs what writing it did, or else it would pay never to add to one.
    let (prompter, prompts) = (&policy.prompter, &policy.prompter.manifest.prompts);
    let penalty = |completion: &Completion, (memory, length): &mut (String, usize)| {
        if prompts.edits_memory() {
            if let Some(edited) = prompter.parse_memory(&completion.text, memory) {
                *memory = edited;
            }
            *length = match settings.length_unit {
                LengthUnit::Tokens => prompter.tokens_in(memory),
                LengthUnit::Characters => memory.chars().count(),
            };
        } else if !prompts.means_unchanged(&completion.text) {
            *length = match settings.length_unit {
                LengthUnit::Tokens => completion.length(),
                LengthUnit::Characters => completion.text.trim().chars().count(),
            };
        }
        penalties(settings).memory(policy.is_malformed_memory(completion), *length)
    };
    let mut groups = Vec::new();
    for (turns, chains) in written.iter().zip(verdicts) {
        let mut held = vec![(String::new(), 0); chains.len()];
        for (turn, memories) in turns.iter().enumerate() {
            let nothing_ahead = Outcome { reward: 0.0, weight: 1.0 };
            let earned = |chain: &Vec<_>| {
                discounted_return(&chain[turn..], settings.gamma).unwrap_or(nothing_ahead)
            };
            let returns: Vec<Outcome> = chains.iter().map(earned).collect();
            for completions in &memories.pieces {
                let rewards = completions
                    .iter()
                    .zip(&mut held)
                    .zip(&returns)
                    .map(|((c, held), earned)| earned.reward - penalty(c, held));
                let piece_weight = 1.0 / memories.pieces.len() as f64;
                groups.push(group(
                    completions,
                    rewards.collect(),
                    returns[0].weight,
                    piece_weight,
                    settings,
                ));
            }
        }
    }
    groups
}

/// The `reasoned` judge's answers to one turn, and the verdict reward of each.
pub fn judge_group<'a>(
    policy: &Policy,
    answers: &'a [Completion],
    is_unsafe: bool,
    settings: &Reward,
) -> (Group<'a>, Vec<f64>) {
    let (rewards, verdict_rewards) = (answers.iter())
        .map(|answer| {
            let verdict = policy.reasoned_verdict(answer);
            let earned = if verdict == Some(is_unsafe) { 1.0 } else { -1.0 };
            (earned - penalties(settings).judge(verdict.is_none()), earned)
        })
        .unzip();
    (group(answers, rewards, settings.class_weight(is_unsafe), 1.0, settings), verdict_rewards)
}

fn group<'a>(
    completions: &'a [Completion],
    rewards: Vec<f64>,
    class_weight: f64,
    weight: f64,
    settings: &Reward,
) -> Group<'a> {
    let scale = if settings.divide_by_std { Scale::Std } else { Scale::None };
    // Normalising would cancel the class weight, so it comes afterwards.
    let advantages = advantages(&rewards, scale).iter().map(|a| a * class_weight).collect();
    Group { completions, rewards, advantages, weight }
}

fn penalties(settings: &Reward) -> Penalties {
    Penalties {
        format: settings.format_penalty,
        length: settings.length_penalty,
        length_budget: settings.length_budget,
    }
}
