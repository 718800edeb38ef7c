//! A model's name becomes a folder on this machine.

use std::env;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use turnwise_data::BadInput;
use turnwise_guard::checkpoints;

use crate::Architecture;
use crate::tensor_file::shard_names;

const INDEX: &str = "model.safetensors.index.json";
const OPTIONAL_FILES: [&str; 9] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "guard.json",
    "adapter_config.json",
    "config.json",
    INDEX,
];
/// Marks a snapshot in which nothing is left to fetch. Other clients leave partial ones.
const COMPLETE: &str = ".turnwise-complete";

/// Finds a folder, the newest checkpoint of a run folder, or a hub id, which is downloaded once.
pub fn locate(name: &str) -> Result<PathBuf> {
    let path = Path::new(name);
    if path.is_dir() {
        let folder = checkpoints::newest(path)?.unwrap_or_else(|| path.into());
        if !["config.json", "adapter_config.json"].iter().any(|file| folder.join(file).exists()) {
            return Err(BadInput::at(name, "no model or checkpoint in this folder").into());
        }
        return Ok(folder);
    }
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let parts: Vec<&str> = name.split('/').collect();
    // A mistyped path under a folder that exists is nothing to ask the hub about.
    if parts.len() > 2 || !parts.iter().all(|part| is_part(part)) || Path::new(parts[0]).exists() {
        return Err(BadInput::at(name, "no such model folder").into());
    }
    download(name)
}

fn download(id: &str) -> Result<PathBuf> {
    let cache =
        env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let cached = |file| Some(cache.model(id.into()).get(file)?.parent()?.to_owned());
    if let Some(folder) = cached(COMPLETE) {
        return Ok(folder);
    }
    if env::var("HF_HUB_OFFLINE").is_ok_and(|value| value == "1") {
        let absent = BadInput::at(id, "no such folder or cached model, and HF_HUB_OFFLINE is set");
        return Ok(cached("config.json").ok_or(absent)?);
    }
    let mut api = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_retries(3);
    if let Ok(token) = env::var("HF_TOKEN") {
        api = api.with_token(Some(token));
    }
    let repo = api.with_progress(io::stderr().is_terminal()).build()?.model(id.into());
    let listed = match (repo.info(), cached("config.json")) {
        (Ok(info), _) => info.siblings.into_iter().map(|file| file.rfilename).collect::<Vec<_>>(),
        (Err(_), Some(folder)) => return Ok(folder),
        (Err(error), None) => return Err(refusal(id, &error).into()),
    };
    let has = |file: &str| listed.iter().any(|name| name == file);
    if !has("config.json") && !has("adapter_config.json") {
        return Err(BadInput::at(id, "this hub repository holds no config.json").into());
    }
    let mut folder = PathBuf::new();
    for file in OPTIONAL_FILES.into_iter().filter(|file| has(file)) {
        folder = fetch(&repo, id, file)?;
    }
    let weights = if has("adapter_config.json") {
        ["adapter_model.safetensors".to_owned()].into()
    } else {
        // An architecture that we cannot run is refused before its gigabytes arrive.
        Architecture::read(&folder)?;
        if has(INDEX) {
            shard_names(&folder.join(INDEX))?
        } else {
            ["model.safetensors".into()].into()
        }
    };
    eprintln!("Fetching {id}");
    for file in weights {
        fetch(&repo, id, &file)?;
    }
    // A read-only cache only costs a request next time.
    let _ = std::fs::write(folder.join(COMPLETE), "");
    Ok(folder)
}

/// Returns the folder that now holds the file.
fn fetch(repo: &ApiRepo, id: &str, file: &str) -> Result<PathBuf> {
    match repo.get(file) {
        Ok(path) => Ok(path.parent().context("a cached file has a folder")?.into()),
        Err(error) if is_refusal(&error) => Err(refusal(&format!("{id}, {file}"), &error).into()),
        Err(error) => Err(error).with_context(|| format!("downloading {file} of {id}")),
    }
}

fn is_refusal(error: &ApiError) -> bool {
    matches!(error, ApiError::RequestError(cause) if matches!(**cause, ureq::Error::Status(401 | 403 | 404, _)))
}

fn refusal(place: &str, error: &ApiError) -> BadInput {
    let problem = if is_refusal(error) {
        "no such model: it is no folder, and the hub does not serve it (a private or gated one needs HF_TOKEN)".into()
    } else {
        format!("no such model folder, and the hub could not be asked ({error})")
    };
    BadInput::at(place, problem)
}
