//! A model's `config.json`, for either kind of model.

use std::io;
use std::path::Path;

use serde_json::{Value, json};
use turnwise_data::{BadInput, Place, files};

use crate::layout::{self, Projection, Slot};
use crate::{Architecture, EncoderArchitecture};

const FILE: &str = "config.json";

#[derive(Clone, Debug)]
pub enum ModelConfig {
    Decoder(Architecture),
    Encoder(EncoderArchitecture),
}

impl ModelConfig {
    pub fn read(folder: &Path) -> Result<Self, BadInput> {
        let path = folder.join(FILE);
        let json: Value = files::read_json(&path)?;
        match EncoderArchitecture::parse(&json).at(path.display())? {
            Some(encoder) => Ok(Self::Encoder(encoder)),
            None => Architecture::parse(json).map(Self::Decoder).at(path.display()),
        }
    }

    /// Writes the config as it was read, but for the weights' format and an encoder's head.
    pub(crate) fn write(&self, folder: &Path) -> io::Result<()> {
        let mut config = match self {
            Self::Decoder(decoder) => decoder.json.clone(),
            Self::Encoder(encoder) => encoder.json.clone(),
        };
        config["dtype"] = json!("float32");
        config["torch_dtype"] = json!("float32");
        files::write_json(&folder.join(FILE), &config)
    }

    pub fn is_encoder(&self) -> bool {
        matches!(self, Self::Encoder(_))
    }

    pub fn vocab_size(&self) -> usize {
        match self {
            Self::Decoder(decoder) => decoder.vocab_size as usize,
            Self::Encoder(encoder) => encoder.vocab_size as usize,
        }
    }

    /// Every weight of the model itself.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        match self {
            Self::Decoder(decoder) => layout::base_slots(decoder).collect(),
            Self::Encoder(encoder) => encoder.slots(),
        }
    }

    /// Every linear layer of the blocks.
    pub(crate) fn projections(&self) -> Vec<Projection> {
        match self {
            Self::Decoder(decoder) => (0..decoder.num_hidden_layers)
                .flat_map(|layer| layout::projections(decoder, layer))
                .collect(),
            Self::Encoder(encoder) => (0..encoder.num_hidden_layers)
                .flat_map(|layer| encoder.projections(layer))
                .collect(),
        }
    }
}
