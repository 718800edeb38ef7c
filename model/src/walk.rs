//! The fast path: passes over many sequences in which each shared prefix is computed once.
//!
//! A prefix runs first, and its keys and values are detached. What follows it runs in
//! micro-batches, whose gradients add up on those keys and values. Then the prefix is
//! back-propagated once. Only one path of the tree and one micro-batch hold activations at a time.

use std::ops::Range;

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::Decoder;
use crate::decoder::Heads;
use crate::tree::{Step, Tree};

/// The most hidden states handed out at once, which bounds the size of their logits.
const CHUNK_ROWS: usize = 128;

/// A token whose final hidden state is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Output {
    pub sequence: usize,
    pub position: usize,
}

impl Output {
    /// The last token of each sequence. None may be empty.
    pub fn last_of_each(sequences: &[&[u32]]) -> Vec<Self> {
        let last = |(sequence, ids): (usize, &&[u32])| Self { sequence, position: ids.len() - 1 };
        sequences.iter().enumerate().map(last).collect()
    }
}

/// Some of the wanted hidden states. Outputs with the same prefix share a row.
pub struct Rows {
    pub hidden_nd: Tensor,
    /// Indices into the outputs that were asked for.
    pub outputs: Vec<usize>,
    /// The row of each of those.
    pub rows: Vec<usize>,
}

/// Each layer's keys and values.
pub(crate) type KeysValues = Vec<[Tensor; 2]>;

/// A prefix whose followers are still running.
struct Open {
    computed: KeysValues,
    detached: KeysValues,
    /// Stands in for the prefix's own losses.
    loss: Option<Tensor>,
}

/// What a walk does with each micro-batch.
struct Visitor<'a> {
    /// Returns a loss if the walk is to back-propagate one.
    rows: &'a mut dyn FnMut(Rows) -> Result<Option<Tensor>>,
    keys_values: &'a mut dyn FnMut(&KeysValues),
    after_backward: &'a mut dyn FnMut(),
}

impl Decoder {
    /// Hands `visit` the hidden state of every output, with no gradient.
    pub fn read(
        &self,
        sequences: &[&[u32]],
        outputs: &[Output],
        micro_batch_tokens: usize,
        visit: impl FnMut(Rows) -> Result<()>,
    ) -> Result<()> {
        self.read_tree(&Tree::new(sequences), outputs, micro_batch_tokens, visit, |_| {})
    }

    /// `keep` gets the keys and values of every node, in the tree's order.
    pub(crate) fn read_tree(
        &self,
        tree: &Tree,
        outputs: &[Output],
        micro_batch_tokens: usize,
        mut visit: impl FnMut(Rows) -> Result<()>,
        mut keep: impl FnMut(&KeysValues),
    ) -> Result<()> {
        // Here, not in a caller: the switch is per thread.
        let _no_graph = tch::no_grad_guard();
        let rows = &mut |rows| visit(rows).map(|()| None);
        let visitor = Visitor { rows, keys_values: &mut keep, after_backward: &mut || {} };
        self.walk(tree, outputs, micro_batch_tokens, visitor)
    }

    pub(crate) fn backpropagate(
        &self,
        sequences: &[&[u32]],
        outputs: &[Output],
        micro_batch_tokens: usize,
        mut loss: impl FnMut(Rows) -> Result<Tensor>,
        mut after_backward: impl FnMut(),
    ) -> Result<()> {
        let rows = &mut |rows| loss(rows).map(Some);
        let visitor =
            Visitor { rows, keys_values: &mut |_| {}, after_backward: &mut after_backward };
        self.walk(&Tree::new(sequences), outputs, micro_batch_tokens, visitor)
    }

    fn walk(
        &self,
        tree: &Tree,
        outputs: &[Output],
        budget: usize,
        mut visitor: Visitor,
    ) -> Result<()> {
        let node_of = |output: &Output| tree.paths[output.sequence][output.position];
        let mut wanted: Vec<(usize, usize)> = outputs.iter().map(node_of).zip(0..).collect();
        wanted.sort_unstable();

        let mut path: Vec<Open> = Vec::new();
        for step in tree.plan(budget) {
            let loss = match &step {
                Step::Close => path.pop().and_then(Open::into_loss),
                Step::Open(nodes) | Step::Leaves(nodes) => {
                    let before = |node| wanted.partition_point(|(wanted, _)| *wanted < node);
                    let here = &wanted[before(nodes.start)..before(nodes.end)];
                    let by_node: Vec<_> = here.chunk_by(|a, b| a.0 == b.0).collect();
                    let kept =
                        self.compute.indices(by_node.iter().map(|same| same[0].0 - nodes.start));
                    let (hidden_nd, computed) = self.micro_batch(tree, nodes.clone(), &kept, &path);
                    (visitor.keys_values)(&computed);
                    let loss = visitor.visit(&hidden_nd, &by_node)?;
                    if let Step::Open(_) = step {
                        let detached =
                            computed.iter().map(|pair| pair.each_ref().map(detach)).collect();
                        path.push(Open { computed, detached, loss });
                        continue;
                    }
                    loss
                }
            };
            if let Some(loss) = loss {
                visitor.backward(&loss);
            }
        }
        Ok(())
    }

    fn micro_batch(
        &self,
        tree: &Tree,
        nodes: Range<usize>,
        kept: &Tensor,
        path: &[Open],
    ) -> (Tensor, KeysValues) {
        let compute = self.compute;
        let tokens_n = compute.indices(tree.tokens[nodes.clone()].iter().map(|&id| id as usize));
        let positions_n = compute.indices(tree.depths[nodes.clone()].iter().copied());
        let mask = self.mask(tree, nodes);
        let mut computed = KeysValues::new();
        let hidden_nd = self.forward(&tokens_n, &positions_n, Some(kept), |layer, heads| {
            let Heads { queries_nhe, keys_nke, values_nke } = heads;
            let own = [keys_nke, values_nke];
            let [keys, values] = [0, 1].map(|which| {
                let earlier = path.iter().map(|open| &open.detached[layer][which]);
                Tensor::cat(&earlier.chain([&own[which]]).collect::<Vec<_>>(), 0)
            });
            computed.push(own);
            attention(&queries_nhe, &keys, &values, mask.as_ref())
        });
        (hidden_nd, computed)
    }

    /// Lets each node see the open path and its own ancestors. `None` if that is the causal mask.
    fn mask(&self, tree: &Tree, nodes: Range<usize>) -> Option<Tensor> {
        let earlier = tree.depths[nodes.start];
        if earlier == 0 && tree.depths[nodes.end - 1] + 1 == nodes.len() {
            return None;
        }
        let index_n = self.compute.indices(nodes.clone());
        let ends_n = self.compute.indices(tree.ends[nodes.clone()].iter().copied());
        let query_n1 = index_n.unsqueeze(1);
        let hidden = query_n1.lt_tensor(&index_n).logical_or(&query_n1.ge_tensor(&ends_n));
        let own = Tensor::zeros(hidden.size(), self.compute.options())
            .masked_fill(&hidden, f64::NEG_INFINITY);
        Some(own.constant_pad_nd([earlier as i64, 0]))
    }
}

impl Visitor<'_> {
    /// Hands out the rows in chunks. Each chunk's loss is back-propagated as far as its hidden
    /// states at once, which frees its logits. The result carries those gradients on.
    fn visit(
        &mut self,
        hidden_nd: &Tensor,
        by_node: &[&[(usize, usize)]],
    ) -> Result<Option<Tensor>> {
        let mut gradients = Vec::new();
        for (index, chunk) in by_node.chunks(CHUNK_ROWS).enumerate() {
            let leaf =
                detach(&hidden_nd.narrow(0, (index * CHUNK_ROWS) as i64, chunk.len() as i64));
            let pairs = chunk
                .iter()
                .zip(0..)
                .flat_map(|(same, row)| same.iter().map(move |(_, output)| (*output, row)));
            let (outputs, rows) = pairs.unzip();
            if let Some(loss) =
                (self.rows)(Rows { hidden_nd: leaf.shallow_clone(), outputs, rows })?
            {
                self.backward(&loss);
                gradients.push(leaf.grad());
            }
        }
        Ok((!gradients.is_empty()).then(|| carry(hidden_nd, &Tensor::cat(&gradients, 0))))
    }

    fn backward(&mut self, loss: &Tensor) {
        loss.backward();
        (self.after_backward)();
    }
}

impl Open {
    fn into_loss(self) -> Option<Tensor> {
        let pairs = self.computed.iter().flatten().zip(self.detached.iter().flatten());
        let reached = pairs.filter(|(_, leaf)| leaf.grad().defined());
        reached
            .map(|(tensor, leaf)| carry(tensor, &leaf.grad()))
            .chain(self.loss)
            .reduce(|a, b| a + b)
    }
}

/// A leaf with the same value. It collects gradients in f32, as many micro-batches add to them.
fn detach(tensor: &Tensor) -> Tensor {
    if !tensor.requires_grad() {
        return tensor.shallow_clone();
    }
    tensor.detach().to_kind(Kind::Float).set_requires_grad(true)
}

/// A scalar whose gradient at `tensor` is `gradient`, as `backward` can only start from one.
fn carry(tensor: &Tensor, gradient: &Tensor) -> Tensor {
    (tensor * gradient).sum(Kind::Float)
}

fn attention(
    queries_nhe: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    mask: Option<&Tensor>,
) -> Tensor {
    let batched = |heads: &Tensor| heads.to_kind(queries_nhe.kind()).unsqueeze(0).transpose(1, 2);
    let (queries, mut keys, mut values) = (batched(queries_nhe), batched(keys), batched(values));
    // CUDA's fused kernel for masked attention takes no grouped heads.
    let grouped = !queries.device().is_cuda();
    if !grouped {
        let repeats = queries.size()[1] / keys.size()[1];
        [keys, values] =
            [keys, values].map(|heads| heads.repeat_interleave_self_int(repeats, 1, None));
    }
    let causal = mask.is_none();
    Tensor::scaled_dot_product_attention(&queries, &keys, &values, mask, 0.0, causal, None, grouped)
        .transpose(1, 2)
        .squeeze_dim(0)
}
