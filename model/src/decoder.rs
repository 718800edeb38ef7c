//! The parts of a forward pass over packed tokens. Attention, between them, is the caller's business.

use std::cell::RefCell;

use tch::{Kind, Tensor};
use turnwise_backend::cpu::{self, Frozen};
use turnwise_backend::{Compute, Lora, linear, multiply};

use crate::layout::{EMBEDDING, HEAD, projections};
use crate::rope::Rotation;
use crate::tape::{Memo, Stage, Tape};
use crate::{Architecture, Tensors};

/// Up to this many rows, a CPU multiplies faster with the vocabulary matrix on the left.
const FEW_ROWS: i64 = 48;

pub struct Decoder {
    pub architecture: Architecture,
    pub compute: Compute,
    pub(crate) tape: RefCell<Tape>,
    embedding_vd: Tensor,
    layers: Vec<Layer>,
    norm: Norm,
    head_vd: Tensor,
    packed_head: Option<Frozen>,
    frequencies: Tensor,
}

/// One layer's rotated queries and keys, and its values.
pub(crate) struct Heads {
    pub queries_nhe: Tensor,
    pub keys_nke: Tensor,
    pub values_nke: Tensor,
}

struct Layer {
    input_layernorm: Norm,
    qkv: Linear,
    qk_norm: Option<[Norm; 2]>,
    o: Linear,
    post_attention_layernorm: Norm,
    gate_up: Linear,
    down: Linear,
}

struct Linear {
    weight: Tensor,
    packed: Option<Frozen>,
    bias: Option<Tensor>,
    lora: Option<Lora>,
}

struct Norm {
    weight: Tensor,
    epsilon: f64,
}

impl Decoder {
    /// `weights` are named as in `layout`. The decoder shares their memory.
    pub(crate) fn new(
        architecture: Architecture,
        weights: &Tensors,
        lora_scale: f64,
        compute: Compute,
    ) -> Self {
        let get = |name: &str| weights[name].shallow_clone();
        let find = |name: String| weights.get(&name).map(Tensor::shallow_clone);
        let epsilon = architecture.rms_norm_eps;
        let layer = |index: usize| {
            let norm = |name| Norm {
                weight: get(&format!("model.layers.{index}.{name}.weight")),
                epsilon,
            };
            let [qkv, o, gate_up, down] = projections(&architecture, index).map(|fused| {
                let name = &fused.name;
                Linear {
                    weight: get(&format!("{name}.weight")),
                    packed: None,
                    bias: find(format!("{name}.bias")),
                    lora: fused.lora(weights, lora_scale),
                }
            });
            Layer {
                input_layernorm: norm("input_layernorm"),
                qkv,
                qk_norm: architecture
                    .qk_norm
                    .then(|| ["self_attn.q_norm", "self_attn.k_norm"].map(norm)),
                o,
                post_attention_layernorm: norm("post_attention_layernorm"),
                gate_up,
                down,
            }
        };
        let frequencies = compute.floats(architecture.rope.frequencies(architecture.head_dim));
        Self {
            embedding_vd: get(EMBEDDING),
            layers: (0..architecture.num_hidden_layers).map(layer).collect(),
            norm: Norm { weight: get("model.norm.weight"), epsilon },
            head_vd: get(if architecture.tie_word_embeddings { EMBEDDING } else { HEAD }),
            packed_head: None,
            frequencies,
            architecture,
            compute,
            tape: RefCell::default(),
        }
    }

    /// Lets frozen matrices keep packed copies, where that makes their products faster.
    pub(crate) fn pack(&mut self) {
        for Layer { qkv, o, gate_up, down, .. } in &mut self.layers {
            for linear in [qkv, o, gate_up, down] {
                linear.packed = Frozen::new(&linear.weight);
            }
        }
        self.packed_head = Frozen::new(&self.head_vd.tr());
    }

    /// The residual stream stays in f32: small models carry values of 10⁴ and more in it.
    pub(crate) fn embed(&self, tokens_n: &Tensor) -> Tensor {
        self.embedding_vd.index_select(0, tokens_n).to_kind(Kind::Float)
    }

    pub(crate) fn rotation(&self, positions_n: &Tensor) -> Rotation {
        Rotation::new(positions_n, &self.frequencies, self.compute.kind)
    }

    /// A layer up to its attention.
    pub(crate) fn heads(
        &self,
        index: usize,
        stream_nd: &Tensor,
        rotation: &Rotation,
        memo: &Memo,
    ) -> Heads {
        let layer = &self.layers[index];
        let input_nd = &layer.input_layernorm.forward(stream_nd, self.compute.kind);
        let Architecture { num_attention_heads: h, num_key_value_heads: k, head_dim: e, .. } =
            self.architecture;
        let mut qkv = layer
            .qkv
            .forward(input_nd, (index, Stage::Qkv), memo)
            .view([-1, h + 2 * k, e])
            .split_with_sizes([h, k, k], 1);
        for (heads, norm) in qkv.iter_mut().zip(layer.qk_norm.iter().flatten()) {
            *heads = norm.forward(&heads.to_kind(Kind::Float), self.compute.kind);
        }
        Heads {
            queries_nhe: rotation.apply(&qkv[0]),
            keys_nke: rotation.apply(&qkv[1]),
            values_nke: qkv[2].contiguous(),
        }
    }

    /// The rest of a layer, given what each query read.
    pub(crate) fn mix(
        &self,
        index: usize,
        stream_nd: &Tensor,
        read_nhe: &Tensor,
        memo: &Memo,
    ) -> Tensor {
        let layer = &self.layers[index];
        // Passes differ in which rows they take through the last layer.
        let memo = if index + 1 == self.layers.len() { &Memo::Off } else { memo };
        let stream_nd =
            stream_nd + layer.o.forward(&read_nhe.flatten(1, 2), (index, Stage::O), memo);
        let input_nd = layer.post_attention_layernorm.forward(&stream_nd, self.compute.kind);
        let gate_up = layer.gate_up.forward(&input_nd, (index, Stage::GateUp), memo);
        stream_nd + layer.down.forward(&swiglu(&gate_up), (index, Stage::Down), memo)
    }

    /// The final f32 hidden states.
    pub(crate) fn finish(&self, stream_nd: &Tensor) -> Tensor {
        self.norm.forward(stream_nd, Kind::Float)
    }

    /// The f32 logits over the whole vocabulary.
    pub fn logits(&self, hidden_nd: &Tensor) -> Tensor {
        let hidden_nd = hidden_nd.to_kind(self.compute.kind);
        let packed =
            self.packed_head.as_ref().and_then(|head| head.multiply(&hidden_nd, None, None));
        let logits_nv = packed.unwrap_or_else(|| match hidden_nd.size()[0] {
            ..=FEW_ROWS if !self.compute.device.is_cuda() => {
                multiply(&self.head_vd, &hidden_nd.tr()).tr().contiguous()
            }
            _ => multiply(&hidden_nd, &self.head_vd.tr()),
        });
        logits_nv.to_kind(Kind::Float)
    }

    /// The logits of a few tokens, multiplied in f32.
    pub fn logits_of(&self, hidden_nd: &Tensor, ids: &[u32]) -> Tensor {
        let ids = self.compute.indices(ids.iter().map(|&id| id as usize));
        hidden_nd.mm(&self.head_vd.index_select(0, &ids).to_kind(Kind::Float).tr())
    }
}

impl Linear {
    fn forward(&self, input: &Tensor, at: (usize, Stage), memo: &Memo) -> Tensor {
        let known = memo.known(at);
        let (lora, known) = (self.lora.as_ref(), known.as_ref());
        let packed = self.packed.as_ref().and_then(|frozen| frozen.multiply(input, lora, known));
        let product = packed.unwrap_or_else(|| linear(input, &self.weight, lora, known));
        memo.note(at, &product);
        self.bias.iter().fold(product, |product, bias| product + bias)
    }
}

impl Norm {
    fn forward(&self, input: &Tensor, kind: Kind) -> Tensor {
        let Self { weight, epsilon } = self;
        let plain = || input.rms_norm(weight.size(), Some(weight), *epsilon);
        cpu::cast(cpu::rms_norm(input, weight, *epsilon).unwrap_or_else(plain), kind)
    }
}

fn swiglu(gate_up: &Tensor) -> Tensor {
    cpu::swiglu(gate_up).unwrap_or_else(|| {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
    })
}
