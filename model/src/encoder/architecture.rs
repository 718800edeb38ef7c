//! The `config.json` of a BERT or RoBERTa encoder, and the names of its weights.
//!
//! A trained one is stored as transformers' `ForTokenClassification` model. The mean of that
//! model's logits over the tokens is our head applied to the mean of the hidden states.

use serde_json::{Value, json};

use crate::architecture::{field, size};
use crate::layout::{Form, Projection, Slot};

/// Each `model_type`, with the class that loads it and the prefix of its weights.
pub(crate) const FAMILIES: [(&str, &str, &str); 3] = [
    ("bert", "BertForTokenClassification", "bert"),
    ("roberta", "RobertaForTokenClassification", "roberta"),
    ("xlm-roberta", "XLMRobertaForTokenClassification", "roberta"),
];
pub(crate) const HEAD: &str = "classifier";

#[derive(Clone, Debug)]
pub struct EncoderArchitecture {
    pub vocab_size: i64,
    pub(crate) hidden_size: i64,
    pub(crate) intermediate_size: i64,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: i64,
    pub(crate) layer_norm_eps: f64,
    max_position_embeddings: i64,
    type_vocab_size: i64,
    /// RoBERTa counts positions from after its padding id.
    pub(crate) first_position: usize,
    pub(crate) prefix: &'static str,
    /// Whether the weights include our head. Any other classifier is left out.
    pub(crate) has_head: bool,
    /// As it is written, with our head.
    pub(crate) json: Value,
}

impl EncoderArchitecture {
    /// `None` for a model of another family.
    pub(crate) fn parse(json: &Value) -> Result<Option<Self>, String> {
        let family = FAMILIES.into_iter().find(|(name, ..)| json["model_type"] == *name);
        let Some((_, class, prefix)) = family else { return Ok(None) };
        for (name, only) in [
            ("hidden_act", json!("gelu")),
            ("position_embedding_type", json!("absolute")),
            ("is_decoder", json!(false)),
            ("quantization_config", Value::Null),
        ] {
            if !json[name].is_null() && json[name] != only {
                return Err(format!("`{name}` is {}, which is not supported", json[name]));
            }
        }
        let hidden_size = size(json, "hidden_size", None)?;
        let num_attention_heads = size(json, "num_attention_heads", None)?;
        if hidden_size % num_attention_heads != 0 {
            return Err("`num_attention_heads` must divide `hidden_size`".into());
        }
        let padding: u16 = field(json, "pad_token_id")?.unwrap_or(1);
        let (labels, mut written) = (json!({"0": "keep", "1": "deny"}), json.clone());
        written["architectures"] = json!([class]);
        written["id2label"] = labels.clone();
        written["label2id"] = json!({"keep": 0, "deny": 1});
        Ok(Some(Self {
            vocab_size: size(json, "vocab_size", None)?,
            hidden_size,
            intermediate_size: size(json, "intermediate_size", None)?,
            num_hidden_layers: size(json, "num_hidden_layers", None)? as usize,
            num_attention_heads,
            layer_norm_eps: field(json, "layer_norm_eps")?.unwrap_or(1e-12),
            max_position_embeddings: size(json, "max_position_embeddings", Some(512))?,
            type_vocab_size: size(json, "type_vocab_size", Some(2))?,
            first_position: if prefix == "roberta" { usize::from(padding) + 1 } else { 0 },
            prefix,
            has_head: json["id2label"] == labels,
            json: written,
        }))
    }

    /// The most tokens of a prompt.
    pub fn positions(&self) -> usize {
        (self.max_position_embeddings as usize).saturating_sub(self.first_position)
    }

    pub(crate) fn projections(&self, layer: usize) -> [Projection; 4] {
        let (hidden, wide) = (self.hidden_size, self.intermediate_size);
        let module = |name: &&str| format!("{}.encoder.layer.{layer}.{name}", self.prefix);
        let fuse = |name: &str, inputs, outputs, modules: &[&str]| Projection {
            name: format!("{layer}.{name}"),
            inputs,
            modules: modules.iter().map(|name| (module(name), outputs)).collect(),
            has_bias: true,
        };
        let qkv = ["attention.self.query", "attention.self.key", "attention.self.value"];
        [
            fuse("qkv", hidden, hidden, &qkv),
            fuse("o", hidden, hidden, &["attention.output.dense"]),
            fuse("up", hidden, wide, &["intermediate.dense"]),
            fuse("down", wide, hidden, &["output.dense"]),
        ]
    }

    /// Every weight of the model itself, with the head last.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        let (prefix, hidden) = (self.prefix, self.hidden_size);
        let single = |name: String, stored: String, shape: &[i64]| Slot {
            name,
            form: Form::F32,
            parts: vec![(stored, shape.into())],
        };
        let norm = |name: &str, module: &str| {
            ["weight", "bias"].map(|role| {
                single(
                    format!("{name}.{role}"),
                    format!("{prefix}.{module}.LayerNorm.{role}"),
                    &[hidden],
                )
            })
        };
        let mut slots = Vec::new();
        for (table, rows) in [
            ("word", self.vocab_size),
            ("position", self.max_position_embeddings),
            ("token_type", self.type_vocab_size),
        ] {
            let stored = format!("{prefix}.embeddings.{table}_embeddings.weight");
            slots.push(single(format!("{table}_embeddings"), stored, &[rows, hidden]));
        }
        slots.extend(norm("norm", "embeddings"));
        for layer in 0..self.num_hidden_layers {
            for (name, block) in [("o_norm", "attention.output"), ("down_norm", "output")] {
                slots.extend(norm(
                    &format!("{layer}.{name}"),
                    &format!("encoder.layer.{layer}.{block}"),
                ));
            }
            for fused in self.projections(layer) {
                slots.extend(fused.own_slots(Form::F32));
            }
        }
        for (role, shape) in [("weight", &[2, hidden][..]), ("bias", &[2])] {
            slots.push(single(format!("{HEAD}.{role}"), format!("{HEAD}.{role}"), shape));
        }
        slots
    }

    /// The names under which files hold a weight: a bare encoder's have no prefix, and the first
    /// BERT models call a norm's weight and bias gamma and beta.
    pub(crate) fn spellings(&self, name: &str) -> Vec<String> {
        let old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        let bare = |name: &str| name.strip_prefix(&format!("{}.", self.prefix)).map(String::from);
        [bare(name), bare(&old), Some(old)].into_iter().flatten().collect()
    }
}
