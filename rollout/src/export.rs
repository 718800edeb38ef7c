//! A checkpoint becomes a folder that transformers, or PEFT, loads as it is.

use std::path::Path;

use anyhow::Result;
use turnwise_backend::Compute;
use turnwise_data::{BadInput, Key, files};
use turnwise_model::{Adapter, Tuning, locate};

use crate::Policy;

/// Writes the whole model in f32, as bf16 would round small updates away, or else only the adapter.
pub fn export(guard: &str, out: &Path, adapter_only: bool) -> Result<()> {
    if out.exists() && !out.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
        return Err(
            BadInput::at(out.display(), "already exists; name a new or empty folder").into()
        );
    }
    let tuning = if adapter_only {
        let none = || BadInput::at(guard, "it has no adapter; export it without --adapter");
        Tuning::Lora(Adapter::read(&locate(guard)?)?.ok_or_else(none)?.lora, Key::new(0))
    } else {
        Tuning::Frozen
    };
    let policy = Policy::load(guard, tuning, Compute::CPU_F32)?;
    files::write_folder(out, |folder| policy.save(folder))
}
