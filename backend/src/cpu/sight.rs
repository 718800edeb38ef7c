//! Which keys each query sees, in the form that the attention kernel walks.

use std::ops::Range;
use std::sync::Arc;

use super::LANES;

/// The queries that share a key head are numbered token by token, and taken 16 at a time. Each such
/// panel lists only the keys that one of its queries sees, so what is masked costs nothing.
#[derive(Clone)]
pub struct Sight {
    /// For each panel, its keys in order.
    pub(super) panels: Arc<[Vec<Seen>]>,
    pub(super) tokens: usize,
    pub(super) heads_per_key: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Seen {
    pub key: u32,
    /// One bit for each query of the panel.
    pub by: u16,
}

/// The keys that one token sees.
#[derive(Clone, Debug, Default)]
pub struct Runs(Vec<Range<usize>>);

impl Extend<usize> for Runs {
    fn extend<T: IntoIterator<Item = usize>>(&mut self, keys: T) {
        for key in keys {
            match self.0.last_mut() {
                Some(last) if last.end == key => last.end += 1,
                _ => self.0.push(key..key + 1),
            }
        }
    }
}

impl Sight {
    /// Each token must see one key at least.
    pub fn new(tokens: &[Runs], heads_per_key: usize) -> Self {
        let keys = tokens.iter().flat_map(|runs| &runs.0).map(|run| run.end).max();
        let mut lanes = vec![0u16; keys.unwrap_or_default()];
        let panel = |first: usize| {
            for lane in 0..LANES {
                // Lanes past the last query repeat it.
                let token = ((first + lane) / heads_per_key).min(tokens.len() - 1);
                for run in &tokens[token].0 {
                    lanes[run.clone()].iter_mut().for_each(|by| *by |= 1 << lane);
                }
            }
            let keys = (0..).zip(&mut lanes).filter(|(_, by)| **by != 0);
            keys.map(|(key, by)| Seen { key, by: std::mem::take(by) }).collect()
        };
        let panels = (0..tokens.len() * heads_per_key).step_by(LANES).map(panel).collect();
        Self { panels, tokens: tokens.len(), heads_per_key }
    }
}
