//! A decoder's `config.json`, under Hugging Face's names.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::encoder;
use crate::rope::Rope;

const MAX_SIZE: i64 = 1 << 22;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub vocab_size: i64,
    pub max_position_embeddings: usize,
    pub(crate) hidden_size: i64,
    pub(crate) intermediate_size: i64,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: i64,
    pub(crate) num_key_value_heads: i64,
    pub(crate) head_dim: i64,
    pub(crate) rms_norm_eps: f64,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) o_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    pub(crate) rope: Rope,
    pub(crate) json: Value,
}

impl Architecture {
    pub(crate) fn parse(json: Value) -> Result<Self, String> {
        let family = json["model_type"].as_str().unwrap_or_default();
        if !["llama", "qwen2", "qwen3"].contains(&family) {
            let named = json["architectures"][0].as_str().map(|name| format!(" ({name})"));
            let (found, named) = (&json["model_type"], named.unwrap_or_default());
            let encoders = encoder::FAMILIES.map(|(name, ..)| name).join(", ");
            return Err(format!(
                "`model_type` is {found}{named}; expected llama, qwen2 or qwen3, or an encoder: {encoders}"
            ));
        }
        for (name, only) in [
            ("hidden_act", json!("silu")),
            ("use_sliding_window", json!(false)),
            ("quantization_config", Value::Null),
        ] {
            if !json[name].is_null() && json[name] != only {
                return Err(format!("`{name}` is {}, which is not supported", json[name]));
            }
        }
        let size = |name, default| size(&json, name, default);
        let flag = |name| field::<bool>(&json, name).map(Option::unwrap_or_default);
        let hidden_size = size("hidden_size", None)?;
        let num_attention_heads = size("num_attention_heads", None)?;
        let num_key_value_heads = size("num_key_value_heads", Some(num_attention_heads))?;
        let usual_head = if family == "qwen3" { 128 } else { hidden_size / num_attention_heads };
        let head_dim = size("head_dim", Some(usual_head))?;
        if num_attention_heads % num_key_value_heads != 0 || head_dim % 2 != 0 {
            return Err(
                "`num_key_value_heads` must divide `num_attention_heads`, and `head_dim` be even"
                    .into(),
            );
        }
        Ok(Self {
            vocab_size: size("vocab_size", None)?,
            max_position_embeddings: field(&json, "max_position_embeddings")?.unwrap_or(2048),
            hidden_size,
            intermediate_size: size("intermediate_size", None)?,
            num_hidden_layers: size("num_hidden_layers", None)? as usize,
            num_attention_heads,
            num_key_value_heads,
            head_dim,
            rms_norm_eps: field(&json, "rms_norm_eps")?.unwrap_or(1e-6),
            tie_word_embeddings: flag("tie_word_embeddings")?,
            qkv_bias: family == "qwen2" || flag("attention_bias")?,
            o_bias: family != "qwen2" && flag("attention_bias")?,
            mlp_bias: family == "llama" && flag("mlp_bias")?,
            qk_norm: family == "qwen3",
            rope: Rope::parse(&json)?,
            json,
        })
    }
}

pub(crate) fn size(json: &Value, name: &str, default: Option<i64>) -> Result<i64, String> {
    match field(json, name)?.or(default) {
        Some(size @ 1..=MAX_SIZE) => Ok(size),
        _ => Err(format!("`{name}` is {}; expected 1 to {MAX_SIZE}", json[name])),
    }
}

/// A field that may be absent or null.
pub(crate) fn field<'a, T: Deserialize<'a>>(
    json: &'a Value,
    name: &str,
) -> Result<Option<T>, String> {
    Option::deserialize(&json[name]).map_err(|error| format!("`{name}`: {error}"))
}
