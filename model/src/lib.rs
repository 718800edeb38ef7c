//! Llama and Qwen decoders, and BERT-family encoders: weights in and out, LoRA, and passes that share prefixes.
//!
//! Tensor names end in their dimensions: `n` tokens, `d` hidden size, `h` query heads, `k` key
//! heads, `e` head size, `v` vocabulary, `g` groups, `c` cache slots, `b` sequences, `l` their length.

mod adapter;
mod architecture;
mod attention;
mod config;
mod decoder;
mod decoding;
mod embedder;
mod encoder;
mod footprint;
mod hub;
mod layout;
mod micro_batch;
mod model;
mod network;
mod parameter;
mod rope;
mod snapshot;
mod tape;
mod tensor_file;
mod tree;
mod values;
mod walk;

pub use adapter::{Adapter, Lora};
pub use architecture::Architecture;
pub use config::ModelConfig;
pub use decoder::Decoder;
pub use decoding::{Branch, Forking, Lockstep};
pub use embedder::Embedder;
pub use encoder::{Encoder, EncoderArchitecture};
pub use footprint::{Footprint, WeightCounts};
pub use hub::locate;
pub use model::{Model, Tuning};
pub use network::{Margins, Network, Readout};
pub use parameter::Parameter;
pub use walk::{Output, Rows, chunk_rows};

/// Tensors by name.
pub type Tensors = std::collections::BTreeMap<String, tch::Tensor>;
