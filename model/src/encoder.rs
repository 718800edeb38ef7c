//! A BERT sentence encoder with mean pooling, such as all-MiniLM-L6-v2. It runs on the CPU in f32.

use std::path::Path;

use anyhow::{Error, Result};
use serde::Deserialize;
use serde_json::Value;
use tch::{Kind, Tensor};
use tokenizers::{Tokenizer, TruncationParams};
use turnwise_backend::Compute;
use turnwise_data::{BadInput, Place, files};

use crate::hub;
use crate::tensor_file::TensorFiles;

pub struct Encoder {
    config: Config,
    tokenizer: Tokenizer,
    words: Tensor,
    /// With the first token type added.
    positions: Tensor,
    norm: Affine,
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
struct Config {
    vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u16,
    num_attention_heads: u32,
    max_position_embeddings: u32,
    type_vocab_size: u32,
    layer_norm_eps: f64,
}

struct Layer {
    qkv: [Affine; 3],
    attention_output: Affine,
    attention_norm: Affine,
    intermediate: Affine,
    output: Affine,
    output_norm: Affine,
}

/// A weight and a bias.
struct Affine(Tensor, Tensor);

impl Config {
    fn read(folder: &Path) -> Result<Self, BadInput> {
        let path = folder.join("config.json");
        let json: Value = files::read_json(&path)?;
        if json["model_type"] != "bert" || json["hidden_act"] != "gelu" {
            let problem = format!(
                "`model_type` is {}; expected a bert encoder with gelu",
                json["model_type"]
            );
            return Err(BadInput::at(path.display(), problem));
        }
        Self::deserialize(json).at(path.display())
    }
}

impl Encoder {
    /// `name` is a folder or a hub id.
    pub fn load(name: &str) -> Result<Self> {
        let folder = hub::locate_checked(name, |folder| Config::read(folder).map(drop))?;
        let (config, files) = (Config::read(&folder)?, TensorFiles::open(&folder, "model")?);
        let (hidden, wide) = (config.hidden_size.into(), config.intermediate_size.into());
        let affine = |name: String, shape: &[i64]| -> Result<Affine> {
            Ok(Affine(
                files.get(&format!("{name}.weight"), shape)?,
                files.get(&format!("{name}.bias"), &shape[..1])?,
            ))
        };
        let layer = |index| -> Result<Layer> {
            let part = |name, shape: &[i64]| affine(format!("encoder.layer.{index}.{name}"), shape);
            let square = |name| part(name, &[hidden, hidden]);
            Ok(Layer {
                qkv: [
                    square("attention.self.query")?,
                    square("attention.self.key")?,
                    square("attention.self.value")?,
                ],
                attention_output: square("attention.output.dense")?,
                attention_norm: part("attention.output.LayerNorm", &[hidden])?,
                intermediate: part("intermediate.dense", &[wide, hidden])?,
                output: part("output.dense", &[hidden, wide])?,
                output_norm: part("output.LayerNorm", &[hidden])?,
            })
        };
        let table = |name, rows: u32| {
            files.get(&format!("embeddings.{name}_embeddings.weight"), &[rows.into(), hidden])
        };
        Ok(Self {
            tokenizer: tokenizer(&folder, config.max_position_embeddings as usize)?,
            words: table("word", config.vocab_size)?,
            positions: table("position", config.max_position_embeddings)?
                + table("token_type", config.type_vocab_size)?.get(0),
            norm: affine("embeddings.LayerNorm".into(), &[hidden])?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            config,
        })
    }

    /// A vector of length 1. As in sentence-transformers, text past the model's limit is not read.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>> {
        let encoding = self.tokenizer.encode(text, true).map_err(Error::msg)?;
        let ids_n = Compute::CPU_F32.indices(encoding.get_ids().iter().map(|&id| id as usize));
        let linear =
            |Affine(weight, bias): &Affine, input: &Tensor| input.linear(weight, Some(bias));
        let norm = |Affine(weight, bias): &Affine, input: Tensor| {
            input.layer_norm(
                weight.size(),
                Some(weight),
                Some(bias),
                self.config.layer_norm_eps,
                false,
            )
        };
        let embedded =
            self.words.index_select(0, &ids_n) + self.positions.narrow(0, 0, encoding.len() as i64);
        let mut hidden_nd = norm(&self.norm, embedded);
        for layer in &self.layers {
            let heads = |part| {
                linear(part, &hidden_nd)
                    .unflatten(1, [self.config.num_attention_heads.into(), -1])
                    .transpose(0, 1)
            };
            let [queries, keys, values] = layer.qkv.each_ref().map(heads);
            let read_hne = Tensor::scaled_dot_product_attention(
                &queries,
                &keys,
                &values,
                None::<Tensor>,
                0.0,
                false,
                None,
                false,
            );
            let read_nd = linear(&layer.attention_output, &read_hne.transpose(0, 1).flatten(1, 2));
            hidden_nd = norm(&layer.attention_norm, hidden_nd + read_nd);
            let mixed_nd =
                linear(&layer.output, &linear(&layer.intermediate, &hidden_nd).gelu("none"));
            hidden_nd = norm(&layer.output_norm, hidden_nd + mixed_nd);
        }
        let mean_d = hidden_nd.mean_dim(0, false, Kind::Float);
        Ok(Vec::try_from(&mean_d / mean_d.norm())?)
    }
}

fn tokenizer(folder: &Path, positions: usize) -> Result<Tokenizer> {
    let (path, settings) =
        (folder.join("tokenizer.json"), folder.join("sentence_bert_config.json"));
    let settings = if settings.exists() { files::read_json(&settings)? } else { Value::Null };
    let max_length =
        settings["max_seq_length"].as_u64().map_or(positions, |most| positions.min(most as usize));
    let mut tokenizer: Tokenizer =
        files::read_text(&path)?.parse::<Tokenizer>().at(path.display())?;
    let truncation = TruncationParams { max_length, ..TruncationParams::default() };
    tokenizer.with_padding(None).with_truncation(Some(truncation)).at(path.display())?;
    Ok(tokenizer)
}
