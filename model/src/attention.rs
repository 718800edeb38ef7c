//! Attention in a micro-batch: by our own kernel on a CPU, and else by libtorch's.

use std::ops::Range;

use tch::Tensor;
use turnwise_backend::cpu::{self, Runs, Sight};

use crate::Decoder;
use crate::tape::{Memo, Stage};
use crate::tree::Tree;

/// What the nodes of a micro-batch see: the open path, and their own ancestors.
pub(crate) enum Mask {
    Listed(Sight),
    Causal,
    Added(Tensor),
}

impl Mask {
    pub fn of_nodes(decoder: &Decoder, tree: &Tree, nodes: Range<usize>) -> Self {
        let (compute, earlier) = (decoder.compute, tree.depths[nodes.start]);
        if cpu::is_supported(compute.device) {
            let mut path = vec![Runs::default()];
            path[0].extend(0..earlier);
            let seen = tree.depths[nodes].iter().zip(earlier..).map(|(depth, key)| {
                path.truncate(depth - earlier + 1);
                let mut runs = path[depth - earlier].clone();
                runs.extend([key]);
                path.push(runs.clone());
                runs
            });
            return Self::listed(decoder, &Vec::from_iter(seen));
        }
        if earlier == 0 && tree.depths[nodes.end - 1] + 1 == nodes.len() {
            return Self::Causal;
        }
        let index_n = compute.indices(nodes.clone());
        let ends_n = compute.indices(tree.ends[nodes].iter().copied());
        let query_n1 = index_n.unsqueeze(1);
        let hidden = query_n1.lt_tensor(&index_n).logical_or(&query_n1.ge_tensor(&ends_n));
        Self::Added(additive(decoder, &hidden.constant_pad_nd([earlier as i64, 0]).logical_not()))
    }

    /// Only where our kernel runs.
    pub fn listed(decoder: &Decoder, tokens: &[Runs]) -> Self {
        let model = &decoder.architecture;
        Self::Listed(Sight::new(
            tokens,
            (model.num_attention_heads / model.num_key_value_heads) as usize,
        ))
    }

    /// Keys and values come in parts: each prefix's, and then the micro-batch's own.
    pub fn attend(
        &self,
        queries_nhe: &Tensor,
        [keys, values]: [&[&Tensor]; 2],
        (layer, memo): (usize, &Memo),
    ) -> Tensor {
        let mask = match self {
            Self::Listed(sight) => {
                let stages = [(layer, Stage::Read), (layer, Stage::LogSums)];
                let known = memo.known(stages[0]).zip(memo.known(stages[1])).map(Into::into);
                let results = cpu::attend(queries_nhe, keys, values, sight, known);
                stages.into_iter().zip(&results).for_each(|(at, result)| memo.note(at, result));
                let [read_nhe, _] = results;
                return read_nhe;
            }
            Self::Causal => None,
            Self::Added(mask) => Some(mask),
        };
        // CUDA's fused kernel for masked attention takes no grouped heads.
        let repeats = queries_nhe.size()[1] / keys[0].size()[1];
        let batched = |heads: &Tensor| heads.unsqueeze(0).transpose(1, 2);
        let [keys, values] = [keys, values].map(|parts| {
            let whole = Tensor::cat(parts, 0).to_kind(queries_nhe.kind());
            batched(
                &whole.unsqueeze(2).expand([-1, -1, repeats, -1], false).flatten(1, 2).contiguous(),
            )
        });
        plain(&batched(queries_nhe), &keys, &values, mask).transpose(1, 2).squeeze_dim(0)
    }
}

/// Zero where a key is seen, and −∞ elsewhere. Its rows start where CUDA's kernel needs them to.
pub(crate) fn additive(decoder: &Decoder, seen_nc: &Tensor) -> Tensor {
    let (rows, keys) = (seen_nc.size()[0], seen_nc.size()[1]);
    Tensor::full(
        [rows, keys + (-keys).rem_euclid(16)],
        f64::NEG_INFINITY,
        decoder.compute.options(),
    )
    .narrow(1, 0, keys)
    .masked_fill_(seen_nc, 0.0)
}

/// With no mask it is causal.
pub(crate) fn plain(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    mask: Option<&Tensor>,
) -> Tensor {
    Tensor::scaled_dot_product_attention(
        queries,
        keys,
        values,
        mask,
        0.0,
        mask.is_none(),
        None,
        false,
    )
}
