//! Keeps the costly results of a rollout's forward passes, so that training need not compute them again.
//!
//! A token's results depend only on the weights and the tokens up to it. So they are filed by that
//! prefix, and any later pass with the same weights finds them, however it is cut into micro-batches.

use std::cell::RefCell;
use std::collections::HashMap;

use tch::Tensor;
use turnwise_backend::{Compute, cpu};

use crate::tree::Tree;
use crate::{Architecture, Decoder};

/// A result within a layer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Stage {
    Qkv,
    Read,
    LogSums,
    O,
    GateUp,
    Down,
}

/// Stands for a sequence of tokens. The default is the empty one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Prefix(usize);

#[derive(Default)]
pub(crate) struct Tape {
    /// In tokens.
    capacity: usize,
    is_on: bool,
    filled: usize,
    prefixes: HashMap<(Prefix, u32), Prefix>,
    rows: HashMap<Prefix, usize>,
    /// By layer and stage, with `capacity` rows. Their memory is touched only as they fill.
    results: HashMap<(usize, Stage), Tensor>,
}

/// What one micro-batch or decoding step has to do with the tape.
pub(crate) enum Memo<'a> {
    Off,
    /// From this row on.
    Write(&'a RefCell<Tape>, i64),
    /// A first row and a count, which need no copy.
    ReadRun(&'a RefCell<Tape>, i64, i64),
    Read(&'a RefCell<Tape>, Tensor),
}

impl Architecture {
    /// What reuse keeps for each token. `None` where there is no reuse.
    pub fn reuse_bytes(&self, compute: Compute) -> Option<usize> {
        let heads = 2 * (self.num_attention_heads + self.num_key_value_heads);
        let values = heads * self.head_dim + 2 * (self.hidden_size + self.intermediate_size);
        let layer = values as usize * compute.kind.elt_size_in_bytes()
            + 4 * self.num_attention_heads as usize;
        cpu::is_supported(compute.device).then_some(layer * self.num_hidden_layers)
    }
}

impl Decoder {
    /// Rollouts from now on keep up to `bytes` of results, and backward passes use them.
    pub fn start_reuse(&self, bytes: usize) {
        let capacity = self.architecture.reuse_bytes(self.compute).map_or(0, |each| bytes / each);
        let mut tape = self.tape.borrow_mut();
        let results = std::mem::take(&mut tape.results);
        let results = if capacity == tape.capacity { results } else { HashMap::new() };
        *tape = Tape { capacity, is_on: capacity > 0, results, ..Tape::default() };
    }

    /// Call before the weights change.
    pub fn end_reuse(&self) {
        self.tape.borrow_mut().is_on = false;
    }

    pub(crate) fn prefix(&self, before: Prefix, token: u32) -> Prefix {
        let mut tape = self.tape.borrow_mut();
        let (new, is_on) = (Prefix(tape.prefixes.len() + 1), tape.is_on);
        if is_on { *tape.prefixes.entry((before, token)).or_insert(new) } else { before }
    }

    /// One for each node.
    pub(crate) fn prefixes(&self, tree: &Tree) -> Vec<Prefix> {
        let mut path = vec![Prefix::default()];
        let of_node = |(&token, &depth): (&u32, &usize)| {
            path.truncate(depth + 1);
            path.push(self.prefix(path[depth], token));
            path[depth + 1]
        };
        tree.tokens.iter().zip(&tree.depths).map(of_node).collect()
    }

    /// For a pass that ends these prefixes, if there is room for all.
    pub(crate) fn write_memo(&self, prefixes: &[Prefix]) -> Memo<'_> {
        let mut tape = self.tape.borrow_mut();
        let first = tape.filled;
        if !tape.is_on || first + prefixes.len() > tape.capacity {
            return Memo::Off;
        }
        tape.rows.extend(prefixes.iter().copied().zip(first..));
        tape.filled += prefixes.len();
        Memo::Write(&self.tape, first as i64)
    }

    /// For a pass that ends these prefixes, if all are known.
    pub(crate) fn read_memo(&self, prefixes: &[Prefix]) -> Memo<'_> {
        let tape = self.tape.borrow();
        let row = |prefix| tape.rows.get(prefix).copied().filter(|_| tape.is_on);
        match prefixes.iter().map(row).collect::<Option<Vec<usize>>>() {
            None => Memo::Off,
            Some(rows) if rows.iter().copied().eq(rows[0]..rows[0] + rows.len()) => {
                Memo::ReadRun(&self.tape, rows[0] as i64, rows.len() as i64)
            }
            Some(rows) => Memo::Read(&self.tape, self.compute.indices(rows)),
        }
    }
}

impl Memo<'_> {
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Read(..) | Self::ReadRun(..))
    }

    pub fn known(&self, at: (usize, Stage)) -> Option<Tensor> {
        match self {
            Self::ReadRun(tape, first, count) => {
                Some(tape.borrow().results[&at].narrow(0, *first, *count))
            }
            Self::Read(tape, rows) => Some(tape.borrow().results[&at].index_select(0, rows)),
            _ => None,
        }
    }

    pub fn note(&self, at: (usize, Stage), result: &Tensor) {
        let Self::Write(tape, first) = self else { return };
        let (mut tape, mut shape) = (tape.borrow_mut(), result.size());
        let count = std::mem::replace(&mut shape[0], tape.capacity as i64);
        let empty = || Tensor::empty(shape, (result.kind(), result.device()));
        tape.results.entry(at).or_insert_with(empty).narrow(0, *first, count).copy_(result);
    }
}
