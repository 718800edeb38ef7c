//! Llama, Qwen2 and Qwen3 decoders: weights in and out, LoRA, and passes that share prefixes.
//!
//! Tensor names end in their dimensions: `n` tokens, `d` hidden size, `h` query heads, `k` key
//! heads, `e` head size, `v` vocabulary, `g` groups, `c` cache slots.

mod adapter;
mod architecture;
mod attention;
mod decoder;
mod decoding;
mod encoder;
mod footprint;
mod hub;
mod layout;
mod micro_batch;
mod model;
mod parameter;
mod rope;
mod snapshot;
mod tape;
mod tensor_file;
mod tree;
mod walk;

pub use adapter::{Adapter, Lora};
pub use architecture::Architecture;
pub use decoder::Decoder;
pub use decoding::{Branch, Forking, Lockstep};
pub use encoder::Encoder;
pub use footprint::Footprint;
pub use hub::locate;
pub use model::{Model, Tuning};
pub use parameter::Parameter;
pub use walk::{Output, Rows, chunk_rows};

/// Tensors by name.
pub type Tensors = std::collections::BTreeMap<String, tch::Tensor>;
