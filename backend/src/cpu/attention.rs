//! Flash attention over the keys that a [`Sight`] lists, forward and backward.
//!
//! The 16 queries of a panel lie side by side, so a softmax needs no sum across a vector, and keys
//! and values need no packing. Blocks of keys pass through the first-level cache.

use tch::{Kind, Tensor};

use super::sight::{Seen, Sight};
use super::strip::{Left, Right, Strip};
use super::{LANES, Output, exp, plain, threads, vectorised, words};
use crate::attach;

const BLOCK: usize = 48;
/// The score of a hidden key. It is finite, so that differences of it are numbers.
const HIDDEN: f32 = -1e30;
/// The most copies of the keys' gradients that threads add to apart.
const MAX_SHARES: usize = 8;

type Lanes = [f32; LANES];

/// What each query reads, and the logarithm of its softmax's sum. Keys and values come as [m, k, e]
/// in parts, which count as joined. Results that are `known` only get their gradient function.
pub fn attend(
    queries_nhe: &Tensor,
    keys: &[&Tensor],
    values: &[&Tensor],
    sight: &Sight,
    known: Option<[Tensor; 2]>,
) -> [Tensor; 2] {
    let parts = |parts: &[&Tensor]| parts.iter().map(|part| part.detach().contiguous()).collect();
    let saved = Saved {
        queries: plain(queries_nhe),
        keys: parts(keys),
        values: parts(values),
        sight: sight.clone(),
    };
    let [read, log_sums] =
        known.map_or_else(|| saved.view().forward(), |known| known.each_ref().map(plain));
    let log_sums_nh = log_sums.shallow_clone();
    let (output, inputs) = (read.shallow_clone(), [&[queries_nhe], keys, values].concat());
    let backward = move |gradient: &Tensor| {
        let [at_queries, at_keys, at_values] =
            saved.view().backward(words(&read), words(&log_sums), words(gradient));
        let lengths = Vec::from_iter(saved.keys.iter().map(|part| part.size()[0]));
        let parts = [at_keys, at_values].map(|whole| whole.split_with_sizes(&lengths, 0));
        [at_queries].into_iter().chain(parts.into_iter().flatten()).map(Some).collect()
    };
    [attach(&output, &inputs, backward).to_kind(queries_nhe.kind()), log_sums_nh]
}

struct Saved {
    queries: Tensor,
    keys: Vec<Tensor>,
    values: Vec<Tensor>,
    sight: Sight,
}

impl Saved {
    fn view(&self) -> Attention<'_> {
        let ([tokens, heads, width], sight) =
            ([0, 1, 2].map(|at| self.queries.size()[at] as usize), &self.sight);
        assert!(tokens == sight.tokens && heads.is_multiple_of(sight.heads_per_key));
        let key_heads = heads / sight.heads_per_key;
        let [keys, values] =
            [&self.keys, &self.values].map(|parts| Rows::new(parts, key_heads, width));
        let scale = (width as f32).sqrt().recip();
        Attention { queries: words(&self.queries), keys, values, sight, key_heads, width, scale }
    }
}

struct Attention<'a> {
    queries: &'a [f32],
    keys: Rows<'a>,
    values: Rows<'a>,
    sight: &'a Sight,
    key_heads: usize,
    /// Of a head.
    width: usize,
    scale: f32,
}

impl Attention<'_> {
    fn forward(&self) -> [Tensor; 2] {
        let (panels, width) = (self.sight.panels.len(), self.width);
        let read = self.like_queries();
        let log_sums = Output::new(&read.tensor.size()[..2]);
        threads::for_each(self.key_heads * panels, |task| {
            let (head, panel, read, log_sums) = (task / panels, task % panels, &read, &log_sums);
            vectorised(
                #[inline(always)]
                || {
                    let queries = self.columns(self.queries, head, panel, self.scale);
                    let (mut block, mut scores) = (vec![0.0; BLOCK * width], [[0.0; LANES]; BLOCK]);
                    let (mut sums, mut highest, mut total) =
                        (vec![[0.0; LANES]; width], [HIDDEN; LANES], [0.0; LANES]);
                    for seen in self.sight.panels[panel].chunks(BLOCK) {
                        let scores = &mut scores[..seen.len()];
                        self.keys.gather(seen, head, &mut block);
                        multiply(rows(&block, width), &queries, scores, false);
                        hide(scores, seen);
                        let new = scores.iter().fold(highest, |a, b| {
                            lanes(|at| if b[at] > a[at] { b[at] } else { a[at] })
                        });
                        let fade = lanes(
                            #[inline(always)]
                            |at| exp(highest[at] - new[at]),
                        );
                        (highest, total) = (new, lanes(|at| total[at] * fade[at]));
                        sums.iter_mut().for_each(|sum| *sum = lanes(|at| sum[at] * fade[at]));
                        for score in scores.iter_mut() {
                            *score = lanes(
                                #[inline(always)]
                                |at| exp(score[at] - highest[at]),
                            );
                            total = lanes(|at| total[at] + score[at]);
                        }
                        self.values.gather(seen, head, &mut block);
                        multiply(columns(&block, width), scores, &mut sums, true);
                    }
                    self.write(read, head, panel, &sums, total.map(f32::recip));
                    for (at, offset) in self.offsets(head, panel).enumerate() {
                        // SAFETY: a query is in one task.
                        let log_sum = unsafe { log_sums.part(offset / width, 1) };
                        log_sum[0] = highest[at] + total[at].ln();
                    }
                },
            )
        });
        [read.tensor, log_sums.tensor]
    }

    /// The gradients of queries, keys and values.
    fn backward(&self, read: &[f32], log_sums: &[f32], gradient: &[f32]) -> [Tensor; 3] {
        let Self { key_heads, width, .. } = *self;
        let (panels, length, threads) =
            (self.sight.panels.len(), self.keys.length, tch::get_num_threads() as usize);
        // A task takes a fixed share of one head's panels, so its sums do not depend on timing.
        let shares = (1..MAX_SHARES).find(|shares| (shares * key_heads).is_multiple_of(threads));
        let (shares, padded) = (shares.unwrap_or(MAX_SHARES), width.next_multiple_of(LANES));
        let at_queries = self.like_queries();
        let at_rows = Output::new(&[key_heads, shares, 2, length, width].map(|size| size as i64));
        threads::for_each(key_heads * shares, |task| {
            let (head, at_queries, at_rows) = (task / shares, &at_queries, &at_rows);
            // SAFETY: each task has its own part.
            let own = unsafe { at_rows.part(task * 2 * length * width, 2 * length * width) };
            own.fill(0.0);
            let (at_keys, at_values) = own.split_at_mut(length * width);
            vectorised(
                #[inline(always)]
                || {
                    let [mut keys, mut values, mut scratch] =
                        [(); 3].map(|()| vec![0.0; BLOCK * padded]);
                    let (mut weights, mut at_scores) =
                        ([[0.0; LANES]; BLOCK], [[0.0; LANES]; BLOCK]);
                    for panel in (task % shares..panels).step_by(shares) {
                        let queries = self.columns(self.queries, head, panel, self.scale);
                        let [gradient, read] =
                            [gradient, read].map(|all| self.columns(all, head, panel, 1.0));
                        let [query_rows, gradient_rows] =
                            [&queries, &gradient].map(|columns| transposed(columns, padded));
                        let pairs = gradient.iter().zip(&read);
                        let mean = pairs
                            .fold([0.0; LANES], |sum, (a, b)| lanes(|at| sum[at] + a[at] * b[at]));
                        let mut log_sum = [0.0; LANES];
                        for (at, offset) in self.offsets(head, panel).enumerate() {
                            log_sum[at] = log_sums[offset / width];
                        }
                        let mut sums = vec![[0.0; LANES]; width];
                        for seen in self.sight.panels[panel].chunks(BLOCK) {
                            let (weights, at_scores) =
                                (&mut weights[..seen.len()], &mut at_scores[..seen.len()]);
                            self.keys.gather(seen, head, &mut keys);
                            self.values.gather(seen, head, &mut values);
                            multiply(rows(&keys, width), &queries, weights, false);
                            multiply(rows(&values, width), &gradient, at_scores, false);
                            hide(weights, seen);
                            for (weight, at_score) in weights.iter_mut().zip(at_scores.iter_mut()) {
                                *weight = lanes(
                                    #[inline(always)]
                                    |at| exp(weight[at] - log_sum[at]),
                                );
                                *at_score = lanes(|at| weight[at] * (at_score[at] - mean[at]));
                            }
                            multiply(columns(&keys, width), at_scores, &mut sums, true);
                            add_to_keys(at_scores, &query_rows, seen, &mut scratch, at_keys, width);
                            add_to_keys(
                                weights,
                                &gradient_rows,
                                seen,
                                &mut scratch,
                                at_values,
                                width,
                            );
                        }
                        self.write(at_queries, head, panel, &sums, [self.scale; LANES]);
                    }
                },
            )
        });
        let at_rows = at_rows.tensor.sum_dim_intlist(1, false, Kind::Float).permute([1, 2, 0, 3]);
        [at_queries.tensor, at_rows.get(0), at_rows.get(1)]
    }

    fn like_queries(&self) -> Output {
        let heads = self.key_heads * self.sight.heads_per_key;
        Output::new(&[self.sight.tokens, heads, self.width].map(|size| size as i64))
    }

    /// Where each query of a panel starts.
    fn offsets(&self, head: usize, panel: usize) -> impl Iterator<Item = usize> {
        let per_key = self.sight.heads_per_key;
        (panel * LANES..self.sight.tokens * per_key).take(LANES).map(move |query| {
            ((query / per_key * self.key_heads + head) * per_key + query % per_key) * self.width
        })
    }

    /// A panel of a tensor like the queries, with one query in each lane. Spare lanes are zero.
    fn columns(&self, all: &[f32], head: usize, panel: usize, scale: f32) -> Vec<Lanes> {
        let mut columns = vec![[0.0; LANES]; self.width];
        for (lane, offset) in self.offsets(head, panel).enumerate() {
            columns
                .iter_mut()
                .zip(&all[offset..])
                .for_each(|(row, value)| row[lane] = value * scale);
        }
        columns
    }

    fn write(&self, output: &Output, head: usize, panel: usize, columns: &[Lanes], scales: Lanes) {
        for (lane, offset) in self.offsets(head, panel).enumerate() {
            // SAFETY: a query is in one panel of one head, and so in one task.
            let output = unsafe { output.part(offset, self.width) };
            output
                .iter_mut()
                .zip(columns)
                .for_each(|(value, row)| *value = row[lane] * scales[lane]);
        }
    }
}

/// Keys or values.
struct Rows<'a> {
    /// Each after the number of its first row.
    parts: Vec<(usize, Part<'a>)>,
    length: usize,
    heads: usize,
    width: usize,
}

enum Part<'a> {
    F32(&'a [f32]),
    Bf16(&'a [u16]),
}

impl<'a> Rows<'a> {
    fn new(tensors: &'a [Tensor], heads: usize, width: usize) -> Self {
        let mut rows = Self { parts: Vec::new(), length: 0, heads, width };
        for tensor in tensors {
            let part = if tensor.kind() == Kind::Float {
                Part::F32(words(tensor))
            } else {
                Part::Bf16(words(tensor))
            };
            rows.parts.push((rows.length, part));
            rows.length += tensor.numel() / (heads * width);
        }
        rows
    }

    /// Copies one head of some rows into `block`, end to end.
    #[inline(always)]
    fn gather(&self, seen: &[Seen], head: usize, block: &mut [f32]) {
        for (&Seen { key, .. }, row) in seen.iter().zip(block.chunks_exact_mut(self.width)) {
            let (first, part) =
                &self.parts[self.parts.partition_point(|(first, _)| *first <= key as usize) - 1];
            let offset = ((key as usize - first) * self.heads + head) * self.width;
            match part {
                Part::F32(all) => row.copy_from_slice(&all[offset..][..self.width]),
                Part::Bf16(all) => {
                    for (value, &bits) in row.iter_mut().zip(&all[offset..][..self.width]) {
                        *value = f32::from_bits(u32::from(bits) << 16);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn lanes(value: impl Fn(usize) -> f32) -> Lanes {
    let mut values = [0.0; LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

fn rows(block: &[f32], width: usize) -> Left<'_> {
    Left { values: block, row_stride: width, stride: 1 }
}

fn columns(block: &[f32], width: usize) -> Left<'_> {
    Left { values: block, row_stride: 1, stride: width }
}

fn multiply(left: Left, right: &[Lanes], output: &mut [Lanes], add: bool) {
    let (depth, right) =
        (right.len(), Right { words: right.as_flattened(), stride: LANES, ahead: 0 });
    Strip { left, right, rows: output.len(), depth, add }.write(output.as_flattened_mut(), LANES);
}

#[inline(always)]
fn hide(scores: &mut [Lanes], seen: &[Seen]) {
    for (score, seen) in scores.iter_mut().zip(seen).filter(|(_, seen)| seen.by != u16::MAX) {
        *score = lanes(|at| if u32::from(seen.by) & 1 << at != 0 { score[at] } else { HIDDEN });
    }
}

/// One row of `width` values for each lane.
fn transposed(columns: &[Lanes], width: usize) -> Vec<f32> {
    let mut rows = vec![0.0; LANES * width];
    for (lane, row) in rows.chunks_exact_mut(width).enumerate() {
        row.iter_mut().zip(columns).for_each(|(value, column)| *value = column[lane]);
    }
    rows
}

/// Adds to each key's row of `sums` the lanes' rows, each times its weight.
#[inline(always)]
fn add_to_keys(
    weights: &[Lanes],
    lane_rows: &[f32],
    seen: &[Seen],
    scratch: &mut [f32],
    sums: &mut [f32],
    width: usize,
) {
    let (left, padded) = (rows(weights.as_flattened(), LANES), lane_rows.len() / LANES);
    for column in (0..padded).step_by(LANES) {
        let right = Right { words: &lane_rows[column..], stride: padded, ahead: 0 };
        Strip { left, right, rows: seen.len(), depth: LANES, add: false }
            .write(&mut scratch[column..], padded);
    }
    for (seen, row) in seen.iter().zip(scratch.chunks_exact(padded)) {
        for (sum, value) in sums[seen.key as usize * width..][..width].iter_mut().zip(row) {
            *sum += value;
        }
    }
}
