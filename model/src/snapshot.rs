//! Downloads the files of one commit of a hub repository, into Hugging Face's cache.
//!
//! hf-hub's own download needs metadata on a ranged request, which caching mirrors do not give.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result};
use hf_hub::api::RepoInfo;
use hf_hub::{Cache, Repo};
use indicatif::{ProgressBar, ProgressStyle};
use turnwise_data::{BadInput, files};
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Response};

const ATTEMPTS: u32 = 3;

pub struct Snapshot {
    pub folder: PathBuf,
    pub commit: String,
    id: String,
    files: Vec<String>,
    hub: Hub,
}

struct Hub {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Snapshot {
    pub fn newest(id: &str, cache: &Cache) -> Result<Self> {
        let hub = Hub::from_env();
        let info: RepoInfo =
            hub.get(id, &format!("api/models/{id}"), |found| Ok(found.into_json()?))?;
        if !info.sha.chars().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(
                BadInput::at(id, format!("the hub names {:?} as its commit", info.sha)).into()
            );
        }
        let repository = cache.path().join(Repo::model(id.into()).folder_name());
        Ok(Self {
            folder: repository.join("snapshots").join(&info.sha),
            commit: info.sha,
            id: id.into(),
            files: info.siblings.into_iter().map(|file| file.rfilename).collect(),
            hub,
        })
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.iter().any(|name| name == file)
    }

    /// The file appears whole or not at all.
    pub fn fetch(&self, file: &str) -> Result<()> {
        let (path, place) = (self.folder.join(file), format!("{}, {file}", self.id));
        if path.exists() {
            return Ok(());
        }
        if !self.has(file) {
            return Err(BadInput::at(place, "this hub repository has no such file").into());
        }
        self.hub.get(&place, &format!("{}/resolve/{}/{file}", self.id, self.commit), |found| {
            let size = found.header("content-length").and_then(|size| size.parse().ok());
            let style = ProgressStyle::with_template("  {msg} {bar:30} {bytes}/{total_bytes}")?;
            let bar =
                ProgressBar::new(size.unwrap_or(0)).with_style(style).with_message(file.to_owned());
            files::write_file(&path, |out| io::copy(&mut bar.wrap_read(found.into_reader()), out))?;
            Ok(())
        })
    }
}

impl Hub {
    fn from_env() -> Self {
        let agent = AgentBuilder::new()
            .try_proxy_from_env(true)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_read(Duration::from_secs(300));
        Self {
            agent: agent.build(),
            endpoint: env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into()),
            token: env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token()),
        }
    }

    /// Tries again when the hub is busy, or the connection breaks.
    fn get<T>(&self, place: &str, path: &str, read: impl Fn(Response) -> Result<T>) -> Result<T> {
        let mut request =
            self.agent.get(&format!("{}/{path}", self.endpoint.trim_end_matches('/')));
        if let Some(token) = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty())
        {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        let mut attempt = 1;
        loop {
            let result = match request.clone().call() {
                Err(ureq::Error::Status(401 | 403 | 404, _)) => {
                    let problem = "no such model: it is no folder, and the hub does not serve it \
                                   (a private or gated one needs HF_TOKEN)";
                    return Err(BadInput::at(place, problem).into());
                }
                response => response.map_err(Into::into).and_then(&read),
            };
            if result.is_ok() || attempt == ATTEMPTS {
                return result
                    .with_context(|| format!("{place}: no such folder, and the download failed"));
            }
            thread::sleep(Duration::from_secs(attempt.into()));
            attempt += 1;
        }
    }
}
