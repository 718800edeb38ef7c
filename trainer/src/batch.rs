//! One rank's share of a step's trajectories.

use std::cmp::Reverse;

use anyhow::Result;
use rayon::prelude::*;
use turnwise_data::{Key, Trajectory};
use turnwise_guard::{Prompter, Reading};
use turnwise_rollout::Episode;

pub struct Batch {
    /// May be empty. All chains of a trajectory stay on one rank, and so do its groups.
    pub episodes: Vec<Episode>,
    /// For each, its place in the whole step, which does not depend on the number of ranks.
    pub places: Vec<usize>,
    /// For each, the source of its random draws, which follows its place.
    pub keys: Vec<Key>,
}

impl Batch {
    /// Every rank reads the whole step, so they agree on the shares without a message.
    pub fn new(
        prompter: &Prompter,
        rows: Vec<Trajectory>,
        key: Key,
        chains: usize,
        (rank, ranks): (usize, usize),
    ) -> Result<Self> {
        let episodes = rows.into_par_iter().map(|row| Episode::new(prompter, row));
        let episodes = episodes.collect::<Result<Vec<_>>>()?;
        // Each chain reads a memory and writes one, for each piece.
        // With quotes, it is the judge that reads about as much.
        let tails = 2 * chains * prompter.manifest.limits.max_memory_tokens;
        let tokens = |reading: &Reading| reading.context_tokens + reading.pieces.len() * tails;
        let costs = episodes.iter().map(|episode| episode.readings.iter().map(tokens).sum());
        let takers = share_out(&costs.collect::<Vec<_>>(), ranks);
        let own = episodes.into_iter().enumerate().filter(|(index, _)| takers[*index] == rank);
        let (places, episodes): (Vec<usize>, _) = own.unzip();
        let keys = places.iter().map(|&place| key.with(place)).collect();
        Ok(Self { episodes, places, keys })
    }
}

/// The rank of each item: the largest first, each to the rank that has least so far.
pub fn share_out(costs: &[usize], ranks: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..costs.len()).collect();
    order.sort_by_key(|&item| Reverse(costs[item]));
    let (mut loads, mut takers) = (vec![0; ranks], vec![0; costs.len()]);
    for item in order {
        takers[item] = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or_default();
        loads[takers[item]] += costs[item];
    }
    takers
}
