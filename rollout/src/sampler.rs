//! Samples completions for groups of prompts.
//!
//! Samples that agree so far share one row of the model, and fork when they draw different tokens.
//! Each has its own random draws, so they stay independent.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};
use turnwise_data::Key;
use turnwise_model::{Branch, KvCache};

use crate::{Distribution, Policy};

/// Keeps a draw below the total of a rounded cumulative sum.
const BELOW_ONE: f64 = 1.0 - 1e-6;

pub struct Request {
    pub prompt: Vec<u32>,
    pub key: Key,
}

#[derive(Clone, Debug, Default)]
pub struct Completion {
    pub prompt: Vec<u32>,
    /// The sampled ids, with the stop token if there was one.
    pub tokens: Vec<u32>,
    /// Without the stop token.
    pub text: String,
    /// False if it ran into the token limit.
    pub stopped: bool,
    /// Summed over its tokens, in nats.
    pub entropy: f64,
}

impl Completion {
    /// Without the stop token.
    pub fn length(&self) -> usize {
        self.tokens.len() - usize::from(self.stopped)
    }
}

/// A request under way.
struct Sample {
    group: usize,
    member: usize,
    row: usize,
}

impl Policy {
    /// One completion for each request. The prompts of a group should start alike, as they share a cache.
    pub fn generate(
        &self,
        groups: &[Vec<Request>],
        distribution: &Distribution,
    ) -> Result<Vec<Vec<Completion>>> {
        let start = |request: &Request| Completion {
            prompt: request.prompt.clone(),
            ..Completion::default()
        };
        let mut completions: Vec<Vec<_>> =
            groups.iter().map(|group| group.iter().map(start).collect()).collect();

        // Caches that are decoded together are padded to one size, so like sizes go together.
        let slots =
            |group: &Vec<Request>| prompt_slots(group) + group.len() * distribution.max_tokens;
        let mut waiting: Vec<(usize, usize)> = groups.iter().map(slots).zip(0..).collect();
        waiting.sort_unstable();
        while let Some(&(largest, _)) = waiting.last() {
            let room = (self.budgets.cache_tokens / largest.max(1)).max(1);
            let batch = waiting.split_off(waiting.len().saturating_sub(room));
            let batch: Vec<usize> = batch.into_iter().map(|(_, group)| group).collect();
            self.decode(groups, &batch, distribution, &mut completions)?;
        }
        for completion in completions.iter_mut().flatten() {
            completion.text =
                self.prompter.codec.decode(&completion.tokens[..completion.length()])?;
        }
        Ok(completions)
    }

    fn decode(
        &self,
        groups: &[Vec<Request>],
        batch: &[usize],
        distribution: &Distribution,
        completions: &mut [Vec<Completion>],
    ) -> Result<()> {
        let _no_graph = tch::no_grad_guard();
        let decoder = &self.model.decoder;
        let (mut samples, mut prompts, mut rows) = (Vec::new(), Vec::new(), 0);
        for &group in batch {
            let mut distinct = Vec::new();
            for (member, request) in groups[group].iter().enumerate() {
                let row = rows + position_or_push(&mut distinct, request.prompt.as_slice());
                samples.push(Sample { group, member, row });
            }
            rows += distinct.len();
            prompts.push(distinct);
        }
        let widest = batch.iter().map(|&group| groups[group].len()).max().unwrap_or_default();
        let spare_slots = widest * (distribution.max_tokens - 1);
        let (mut cache, mut hidden_nd) =
            KvCache::prefill(decoder, &prompts, spare_slots, self.budgets.micro_batch_tokens)?;

        for position in 0.. {
            let written = vec![position; hidden_nd.size()[0] as usize];
            let log_probs_nv = distribution.log_probs(decoder, &hidden_nd, &written);
            let entropies = Vec::<f64>::try_from(Distribution::entropy(&log_probs_nv))?;
            ensure!(
                entropies.iter().all(|entropy| entropy.is_finite()),
                "the model's logits are not finite"
            );
            let uniform =
                |sample: &Sample| groups[sample.group][sample.member].key.with(position).uniform();
            let tokens = self.draw(&log_probs_nv, distribution, &samples, uniform)?;

            let (mut branches, mut forks) = (Vec::new(), BTreeMap::new());
            for (mut sample, token) in std::mem::take(&mut samples).into_iter().zip(tokens) {
                let completion = &mut completions[sample.group][sample.member];
                completion.tokens.push(token);
                completion.entropy += entropies[sample.row];
                completion.stopped = distribution.stops.contains(&token);
                if !completion.stopped && position + 1 < distribution.max_tokens {
                    sample.row = *forks.entry((sample.row, token)).or_insert_with(|| {
                        branches.push(Branch { parent: sample.row, token });
                        branches.len() - 1
                    });
                    samples.push(sample);
                }
            }
            if samples.is_empty() {
                break;
            }
            hidden_nd = cache.advance(&branches);
        }
        Ok(())
    }

    /// One token for each sample, by inverting its row's cumulative distribution.
    fn draw(
        &self,
        log_probs_nv: &Tensor,
        distribution: &Distribution,
        samples: &[Sample],
        uniform: impl Fn(&Sample) -> f64,
    ) -> Result<Vec<u32>> {
        let compute = self.model.decoder.compute;
        let rows = compute.indices(samples.iter().map(|sample| sample.row));
        let tokens = if distribution.temperature == 0.0 {
            log_probs_nv.argmax(1, false).index_select(0, &rows)
        } else {
            let cumulative = log_probs_nv.exp().cumsum(1, Kind::Float).index_select(0, &rows);
            let draws = compute.floats(samples.iter().map(|sample| uniform(sample) * BELOW_ONE));
            let targets = (draws * cumulative.select(1, -1)).unsqueeze(1);
            targets.searchsorted(&cumulative, false, true, "right", None::<Tensor>).squeeze_dim(1)
        };
        Ok(Vec::<i64>::try_from(tokens)?.into_iter().map(|token| token as u32).collect())
    }
}

/// At least as many slots as a group's prompts take, their common start counted once.
fn prompt_slots(group: &[Request]) -> usize {
    let Some((first, others)) = group.split_first() else { return 0 };
    let own = |other: &Request| {
        other.prompt.len()
            - other.prompt.iter().zip(&first.prompt).take_while(|(a, b)| a == b).count()
    };
    first.prompt.len() + others.iter().map(own).sum::<usize>()
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
