//! How much memory a model's parts take, from its config alone.

use tch::Kind;

use crate::{Architecture, Lora, layout};

pub struct Footprint {
    /// Values in the weights that are not trained.
    pub frozen: usize,
    /// Values in each parameter, in the model's order.
    pub trained: Vec<usize>,
    pub layers: usize,
    /// Bytes for each token in one layer: its keys and values,
    pub cache_bytes: usize,
    /// what a backward pass needs of it,
    pub activation_bytes: usize,
    /// the f32 leaves of its keys and values with their gradients, in a prefix,
    pub prefix_bytes: usize,
    /// and its input.
    pub stream_bytes: usize,
}

impl Architecture {
    /// With no `lora`, all weights are trained.
    pub fn footprint(&self, lora: Option<Lora>, kind: Kind) -> Footprint {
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
        let multiplied = 2 * hidden + 2 * queries + 2 * keys + 4 * wide;
        let bytes = kind.elt_size_in_bytes();
        Footprint {
            frozen,
            trained,
            layers: self.num_hidden_layers,
            cache_bytes: 2 * keys * bytes,
            // A norm keeps its input and its unscaled output, in f32.
            activation_bytes: 8 * normed + bytes * multiplied,
            prefix_bytes: 2 * keys * 8,
            stream_bytes: 4 * hidden,
        }
    }
}
