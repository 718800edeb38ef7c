//! A decoder with its weights: loading them, choosing which are trained, and saving them.

use std::path::Path;

use anyhow::{Context, Result};
use tch::{Kind, Tensor};
use turnwise_backend::Compute;
use turnwise_data::{BadInput, Key};

use crate::layout::{self, EMBEDDING, HEAD, Slot};
use crate::micro_batch::Keep;
use crate::tensor_file::{self, TensorFiles};
use crate::walk::{Output, Rows};
use crate::{Adapter, Architecture, Decoder, Lora, Parameter, Tensors, adapter, locate};

const WEIGHTS: &str = "model";

/// Which weights are trained.
#[derive(Clone, Copy, Debug)]
pub enum Tuning {
    /// None. An adapter is merged in f32.
    Frozen,
    /// All. An adapter is merged in f32 first.
    Full,
    /// An adapter: the one that is loaded, or else a new one drawn from the key.
    Lora(Lora, Key),
}

pub struct Model {
    pub decoder: Decoder,
    pub parameters: Vec<Parameter>,
    /// Whether backward passes compute each layer again, to save memory.
    pub recompute_activations: bool,
    /// The adapter under training.
    pub adapter: Option<Adapter>,
    working: Tensors,
}

impl Model {
    /// Loads a whole model, or an adapter and its base. `name` is anything that [`locate`] finds.
    pub fn load(name: &str, tuning: Tuning, compute: Compute) -> Result<Self> {
        let folder = locate(name)?;
        let stored = Adapter::read(&folder)?;
        let base = match &stored {
            Some(adapter) => locate(&adapter.base).map_err(|error| {
                error.context(format!("the base model of {}", folder.display()))
            })?,
            None => folder.clone(),
        };
        let architecture = Architecture::read(&base)?;
        let mut values = Values {
            base: TensorFiles::open(&base, WEIGHTS)?,
            adapter: stored
                .as_ref()
                .map(|_| TensorFiles::open(&folder, adapter::WEIGHTS))
                .transpose()?,
            merged_lora: None,
        };
        let matrices = 2 * adapter::MODULES.len() * architecture.num_hidden_layers;
        if values.adapter.as_ref().is_some_and(|files| files.len() != matrices) {
            let problem = "the adapter must cover every linear layer and nothing else; merge it with PEFT first";
            return Err(BadInput::at(folder.display(), problem).into());
        }
        let adapter = match (tuning, stored) {
            (Tuning::Lora(lora, _), Some(stored)) if stored.lora != lora => {
                let Lora { rank, alpha } = stored.lora;
                let problem = format!(
                    "its adapter has rank {rank} and alpha {alpha}; set `model.lora_rank` and \
                     `model.lora_alpha` to these, or train on its export"
                );
                return Err(BadInput::at(name, problem).into());
            }
            (Tuning::Lora(..), Some(stored)) => Some(stored),
            (Tuning::Lora(lora, _), None) => {
                let is_local = Path::new(name).is_dir();
                let base = if is_local {
                    folder.canonicalize()?.display().to_string()
                } else {
                    name.into()
                };
                Some(Adapter { lora, base })
            }
            (_, stored) => {
                values.merged_lora = stored.map(|stored| stored.lora);
                None
            }
        };

        let (mut working, mut parameters) = (Tensors::new(), Vec::new());
        for slot in layout::base_slots(&architecture) {
            let value = slot.fuse(|name, shape| values.base(name, shape, &architecture))?;
            match tuning {
                Tuning::Full => parameters.push(Parameter::new(slot, &value, compute)),
                _ => drop(working.insert(slot.name.clone(), place(&slot, &value, compute))),
            }
        }
        if let Tuning::Lora(lora, key) = tuning {
            let layers = 0..architecture.num_hidden_layers;
            let fused = layers.flat_map(|layer| layout::projections(&architecture, layer));
            for slot in fused.flat_map(|projection| lora.slots(&projection)) {
                let value = slot.fuse(|name, shape| match &values.adapter {
                    Some(files) => files.get(name, shape),
                    None => Ok(adapter::initial(key, name, shape)),
                })?;
                parameters.push(Parameter::new(slot, &value, compute));
            }
        }
        working.extend(parameters.iter().map(|p| (p.slot.name.clone(), p.working.shallow_clone())));
        let scale = adapter.as_ref().map_or(0.0, |adapter| adapter.lora.scale());
        let decoder = Decoder::new(architecture, &working, scale, compute).packed();
        Ok(Self { decoder, parameters, recompute_activations: false, adapter, working })
    }

    /// Writes the adapter under training as PEFT does, or else the whole model as transformers does.
    pub fn save(&self, folder: &Path) -> Result<()> {
        self.save_with(
            folder,
            &Vec::from_iter(self.parameters.iter().map(|p| p.value().shallow_clone())),
        )
    }

    /// As [`Model::save`], with `masters` in place of the parameters.
    pub fn save_with(&self, folder: &Path, masters: &[Tensor]) -> Result<()> {
        if let Some(adapter) = &self.adapter {
            adapter.write(folder)?;
            return self.save_like_parameters(folder, adapter::WEIGHTS, masters);
        }
        let architecture = &self.decoder.architecture;
        architecture.write(folder)?;
        let slots = layout::base_slots(architecture);
        let mut weights: Tensors =
            slots.flat_map(|slot| slot.unfuse(&self.working[&slot.name])).collect();
        weights.extend(self.named(masters));
        tensor_file::write(folder, WEIGHTS, &weights, Kind::Float)
    }

    /// Writes the adapter under training at half the size.
    pub fn save_adapter_in_bf16(&self, folder: &Path) -> Result<()> {
        self.adapter.as_ref().context("the model has no adapter")?.write(folder)?;
        let values = Vec::from_iter(self.parameters.iter().map(|p| p.value().shallow_clone()));
        tensor_file::write(folder, adapter::WEIGHTS, &self.named(&values), Kind::BFloat16)
    }

    /// Takes the trained weights from a folder that [`Model::save`] wrote.
    pub fn restore(&mut self, folder: &Path) -> Result<()> {
        let stem = if self.adapter.is_some() { adapter::WEIGHTS } else { WEIGHTS };
        let values = self.load_like_parameters(folder, stem)?;
        for (parameter, value) in self.parameters.iter_mut().zip(values) {
            let value = value?;
            parameter.update(|master| master.copy_(&value));
        }
        Ok(())
    }

    /// One tensor for each parameter, such as its gradient, split up under Hugging Face's names.
    pub fn named(&self, tensors: &[Tensor]) -> Tensors {
        self.parameters.iter().zip(tensors).flat_map(|(p, tensor)| p.slot.unfuse(tensor)).collect()
    }

    pub fn save_like_parameters(
        &self,
        folder: &Path,
        stem: &str,
        tensors: &[Tensor],
    ) -> Result<()> {
        tensor_file::write(folder, stem, &self.named(tensors), Kind::Float)
    }

    /// One f32 tensor on the CPU for each parameter, read only when it is asked for.
    pub fn load_like_parameters(
        &self,
        folder: &Path,
        stem: &str,
    ) -> Result<impl Iterator<Item = Result<Tensor, BadInput>> + use<>> {
        let files = TensorFiles::open(folder, stem)?;
        let slots: Vec<Slot> = self.parameters.iter().map(|p| p.slot.clone()).collect();
        Ok(slots.into_iter().map(move |slot| slot.fuse(|name, shape| files.get(name, shape))))
    }

    /// A frozen decoder with `values` in place of the parameters. It shares every other weight.
    pub fn decoder_with(&self, values: &[Tensor]) -> Decoder {
        let decoder = &self.decoder;
        let mut weights: Tensors =
            self.working.iter().map(|(name, t)| (name.clone(), t.detach())).collect();
        for (Parameter { slot, .. }, value) in self.parameters.iter().zip(values) {
            weights.insert(slot.name.clone(), place(slot, value, decoder.compute));
        }
        Decoder::new(decoder.architecture.clone(), &weights, decoder.lora_scale, decoder.compute)
    }

    /// As [`Decoder::read`], but adds the gradient of each loss to the parameters'.
    pub fn backpropagate(
        &mut self,
        sequences: &[&[u32]],
        outputs: &[Output],
        micro_batch_tokens: usize,
        mut loss: impl FnMut(&Decoder, Rows) -> Result<Tensor>,
    ) -> Result<()> {
        let keep = if self.recompute_activations { Keep::LayerInputs } else { Keep::Activations };
        let Self { decoder, parameters, .. } = self;
        let collect = |only_head: bool| {
            let is_reached =
                |p: &&mut Parameter| !only_head || [EMBEDDING, HEAD].contains(&&*p.slot.name);
            parameters.iter_mut().filter(is_reached).for_each(Parameter::collect_gradient)
        };
        decoder.backpropagate(
            sequences,
            outputs,
            micro_batch_tokens,
            keep,
            |rows| loss(decoder, rows),
            collect,
        )
    }
}

fn place(slot: &Slot, value: &Tensor, compute: Compute) -> Tensor {
    value.to_kind(slot.kind(compute.kind)).to(compute.device)
}

/// Where the weights' values come from.
struct Values {
    base: TensorFiles,
    adapter: Option<TensorFiles>,
    /// Set if the adapter is folded into the base weights.
    merged_lora: Option<Lora>,
}

impl Values {
    fn base(&self, name: &str, shape: &[i64], model: &Architecture) -> Result<Tensor, BadInput> {
        // A file may hold a tied matrix under either name, or both.
        let renamed = name == EMBEDDING && model.tie_word_embeddings && !self.base.contains(name);
        let weight = self.base.get(if renamed { HEAD } else { name }, shape)?;
        let module = name.strip_suffix(".weight").filter(|module| module.ends_with("_proj"));
        let (Some(module), Some(files), Some(lora)) = (module, &self.adapter, self.merged_lora)
        else {
            return Ok(weight);
        };
        let rank = lora.rank as i64;
        let a = files.get(&adapter::name(module, 'A'), &[rank, shape[1]])?;
        let b = files.get(&adapter::name(module, 'B'), &[shape[0], rank])?;
        Ok(weight + b.mm(&a) * lora.scale())
    }
}
