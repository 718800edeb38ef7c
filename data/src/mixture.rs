//! Draws from several parts of a dataset in given proportions. A position alone decides the row.

use std::ops::Range;

use crate::{BadInput, Dataset, Key, Order, Shuffled, Trajectory};

/// Parts of a dataset, each with its weight. With none, the dataset is drawn from as it is.
pub struct Mixture(Vec<(Dataset, f64)>);

pub struct Mixed<'a> {
    streams: Vec<Stream<'a>>,
    position: usize,
}

struct Stream<'a> {
    rows: Shuffled<'a>,
    weight: f64,
    drawn: usize,
}

impl Mixture {
    /// `weights` has one for each source, or none: a source then weighs as much as it has rows.
    ///
    /// With `balance`, a source's rows that have an unsafe turn are drawn as often as its others.
    pub fn new(dataset: &Dataset, weights: &[f64], balance: bool) -> Result<Self, BadInput> {
        let mut parts = Vec::new();
        if weights.is_empty() && !balance {
            return Ok(Self(parts));
        }
        for source in dataset.sources() {
            let of_kind = |is_attacked: bool| {
                dataset
                    .subset(Some(source), |row| (balance && row.has_unsafe_turn()) == is_attacked)
            };
            let mut kinds = vec![of_kind(false)?, of_kind(true)?];
            kinds.retain(|kind| kind.summary.trajectories > 0);
            let rows: usize = kinds.iter().map(|kind| kind.summary.trajectories).sum();
            let each = weights.get(source).copied().unwrap_or(rows as f64) / kinds.len() as f64;
            parts.extend(kinds.into_iter().map(|kind| (kind, each)));
        }
        Ok(Self(parts))
    }

    /// `whole` is the dataset that this mixture was made of.
    pub fn stream<'a>(&'a self, whole: &'a Dataset, key: Key, order: Order) -> Mixed<'a> {
        let stream = |dataset, key, weight| Stream {
            rows: Shuffled::new(dataset, key, order),
            weight,
            drawn: 0,
        };
        let mut streams = Vec::new();
        for (index, (part, weight)) in self.0.iter().enumerate() {
            if !order.references_only || part.summary.reference_memories > 0 {
                streams.push(stream(part, key.named("part").with(index), *weight));
            }
        }
        if streams.is_empty() {
            streams.push(stream(whole, key, 1.0));
        }
        Mixed { streams, position: 0 }
    }
}

impl Mixed<'_> {
    /// The rows at these positions. Every run of them holds each part in about its proportion.
    pub fn rows(&mut self, positions: Range<usize>) -> Result<Vec<Trajectory>, BadInput> {
        if positions.start < self.position {
            self.position = 0;
            self.streams.iter_mut().for_each(|stream| stream.drawn = 0);
        }
        let mut rows = Vec::new();
        while self.position < positions.end {
            let due = |stream: &Stream| (stream.drawn as f64 + 0.5) / stream.weight;
            let Some(next) = self.streams.iter_mut().min_by(|a, b| due(a).total_cmp(&due(b)))
            else {
                break;
            };
            if positions.contains(&self.position) {
                rows.extend(next.rows.rows(next.drawn..next.drawn + 1)?);
            }
            next.drawn += 1;
            self.position += 1;
        }
        Ok(rows)
    }
}
