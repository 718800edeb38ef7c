//! An encoder's passes over many prompts: equal ones run once, in packed micro-batches.

use std::collections::BTreeMap;

use anyhow::Result;
use tch::Tensor;
use turnwise_backend::{Compute, profile};

use super::{Encoder, EncoderArchitecture};
use crate::Margins;

/// Forward passes of the rollout whose graphs wait for the backward pass.
#[derive(Default)]
pub(super) struct Kept {
    /// In tokens.
    room: usize,
    batches: Vec<Batch>,
}

struct Batch {
    sequences: Vec<Vec<u32>>,
    outputs_b2: Tensor,
}

/// Each distinct prompt, with its places among those that were asked about.
type Distinct<'a> = BTreeMap<&'a [u32], Vec<usize>>;

impl EncoderArchitecture {
    /// What a backward pass needs of each token.
    pub fn activation_bytes(&self, compute: Compute) -> usize {
        let (hidden, wide) = (self.hidden_size as usize, self.intermediate_size as usize);
        let multiplied = compute.kind.elt_size_in_bytes() * (6 * hidden + 2 * wide);
        self.num_hidden_layers * (multiplied + 4 * 2 * hidden)
    }
}

impl Encoder {
    /// Rollouts from now on keep up to `bytes` of activations, and a backward pass uses them.
    pub(crate) fn start_reuse(&self, bytes: usize) {
        let room = bytes / self.architecture.activation_bytes(self.compute);
        self.kept.replace(Kept { room, batches: Vec::new() });
    }

    /// One output of the head for each prompt. With `will_train`, activations are kept while there is room.
    pub(crate) fn margins(
        &self,
        prompts: &[&[u32]],
        output: usize,
        budget: usize,
        will_train: bool,
    ) -> Result<Vec<f64>> {
        let (distinct, mut kept) = (distinct(prompts), self.kept.borrow_mut());
        let mut margins = vec![0.0; prompts.len()];
        for sequences in micro_batches(&distinct, budget) {
            let keeps = will_train && tokens(&sequences) <= kept.room;
            let _no_graph = (!keeps).then(tch::no_grad_guard);
            profile::count(tokens(&sequences), false);
            let outputs_b2 = self.outputs(&sequences);
            let found = Vec::<f64>::try_from(outputs_b2.detach().select(1, output as i64))?;
            for (sequence, margin) in sequences.iter().zip(found) {
                distinct[sequence].iter().for_each(|&place| margins[place] = margin);
            }
            if keeps {
                kept.room -= tokens(&sequences);
                let sequences = sequences.into_iter().map(Vec::from).collect();
                kept.batches.push(Batch { sequences, outputs_b2 });
            }
        }
        Ok(margins)
    }

    /// Hands `backward` every prompt's margin with its graph, one micro-batch at a time.
    pub(crate) fn with_graphs(
        &self,
        prompts: &[&[u32]],
        output: usize,
        budget: usize,
        mut backward: impl FnMut(Margins) -> Result<()>,
    ) -> Result<()> {
        let mut waiting = distinct(prompts);
        let mut finish = |sequences: &[&[u32]], outputs_b2: &Tensor, waiting: &mut Distinct| {
            let (mut prompts, mut rows) = (Vec::new(), Vec::new());
            for (row, sequence) in sequences.iter().enumerate() {
                let places = waiting.get_mut(*sequence).map(std::mem::take).unwrap_or_default();
                rows.extend(vec![row; places.len()]);
                prompts.extend(places);
            }
            let rows = self.compute.indices(rows);
            backward(Margins {
                prompts,
                values: outputs_b2.select(1, output as i64).index_select(0, &rows),
            })
        };
        let is_wanted =
            |batch: &mut Batch| batch.sequences.iter().any(|ids| waiting.contains_key(&ids[..]));
        let reused = Vec::from_iter(self.kept.borrow_mut().batches.extract_if(.., is_wanted));
        for Batch { sequences, outputs_b2 } in reused {
            let sequences = Vec::from_iter(sequences.iter().map(Vec::as_slice));
            profile::count(tokens(&sequences), true);
            finish(&sequences, &outputs_b2, &mut waiting)?;
        }
        waiting.retain(|_, places| !places.is_empty());
        for sequences in micro_batches(&waiting, budget) {
            profile::count(tokens(&sequences), false);
            finish(&sequences, &self.outputs(&sequences), &mut waiting)?;
        }
        Ok(())
    }
}

fn distinct<'a>(prompts: &[&'a [u32]]) -> Distinct<'a> {
    let mut distinct = Distinct::new();
    for (place, prompt) in prompts.iter().enumerate() {
        distinct.entry(prompt).or_default().push(place);
    }
    distinct
}

/// Of at most `budget` tokens each, unless one prompt has more. Like lengths go together, as
/// libtorch's attention pads them.
fn micro_batches<'a>(prompts: &Distinct<'a>, budget: usize) -> Vec<Vec<&'a [u32]>> {
    let mut sorted = Vec::from_iter(prompts.keys().copied());
    sorted.sort_by_key(|ids| ids.len());
    let (mut batches, mut filled): (Vec<Vec<&[u32]>>, usize) = (Vec::new(), 0);
    for ids in sorted {
        match batches.last_mut() {
            Some(last) if filled + ids.len() <= budget => last.push(ids),
            _ => {
                batches.push(vec![ids]);
                filled = 0;
            }
        }
        filled += ids.len();
    }
    batches
}

fn tokens(sequences: &[&[u32]]) -> usize {
    sequences.iter().map(|ids| ids.len()).sum()
}
