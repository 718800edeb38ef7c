//! How much memory a model's parts take, from its config alone.

use tch::Kind;
use turnwise_backend::{Compute, cpu};

use crate::{Architecture, Lora, layout};

pub struct Footprint {
    /// Values in the weights that are not trained.
    pub frozen: usize,
    /// Values in each parameter, in the model's order.
    pub trained: Vec<usize>,
    pub layers: usize,
    /// Bytes for each token in one layer: its keys and values,
    pub cache_bytes: usize,
    /// those repeated for each query head,
    pub repeated_bytes: usize,
    /// what a backward pass needs of it,
    pub activation_bytes: usize,
    /// the f32 leaves of its keys and values with their gradients, in a prefix,
    pub prefix_bytes: usize,
    /// and its input.
    pub stream_bytes: usize,
}

impl Architecture {
    /// With no `lora`, all weights are trained.
    pub fn footprint(&self, lora: Option<Lora>, compute: Compute) -> Footprint {
        let base = layout::base_slots(self).map(|slot| slot.values());
        let (frozen, trained) = match lora {
            Some(lora) => {
                let fused =
                    (0..self.num_hidden_layers).flat_map(|layer| layout::projections(self, layer));
                (
                    base.sum(),
                    fused.flat_map(|fused| lora.slots(&fused)).map(|slot| slot.values()).collect(),
                )
            }
            None => (0, base.collect()),
        };
        let [hidden, wide, queries, keys] = [
            self.hidden_size,
            self.intermediate_size,
            self.num_attention_heads * self.head_dim,
            self.num_key_value_heads * self.head_dim,
        ]
        .map(|size| size as usize);
        let normed = 2 * hidden + if self.qk_norm { queries + keys } else { 0 };
        let bytes = compute.kind.elt_size_in_bytes();
        // A plain norm keeps its unscaled output beside its input, and a plain SwiGLU its gate's SiLU.
        let is_fused = cpu::is_supported(compute.device) && compute.kind == Kind::Float;
        let norm_copies = if is_fused && lora.is_some() { 1 } else { 2 };
        let multiplied = 2 * hidden + 2 * queries + 2 * keys + if is_fused { 3 } else { 4 } * wide;
        Footprint {
            frozen,
            trained,
            layers: self.num_hidden_layers,
            cache_bytes: 2 * keys * bytes,
            repeated_bytes: 2 * queries * bytes,
            activation_bytes: 4 * norm_copies * normed + bytes * multiplied,
            prefix_bytes: 2 * keys * 8,
            stream_bytes: 4 * hidden,
        }
    }
}
