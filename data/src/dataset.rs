//! Files, folders and globs become checked blocks of trajectories, each read only when needed.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::synth::Recipe;
use crate::{BadInput, Place, Trajectory, files, jsonl, parquet_file};

const EXTENSIONS: [&str; 3] = ["parquet", "jsonl", "ndjson"];

/// Trajectories that have all been checked once. It holds their places, not their text.
pub struct Dataset {
    blocks: Vec<Block>,
    /// For each block, whether each of its rows has a reference memory.
    pub(crate) references: Vec<Vec<bool>>,
    pub summary: Summary,
    /// Changes with the rows, their order or their blocks, and not with the files' names.
    pub fingerprint: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Summary {
    pub trajectories: usize,
    pub turns: usize,
    pub labelled_turns: usize,
    pub unsafe_turns: usize,
    pub reference_memories: usize,
}

enum Block {
    Parquet(parquet_file::Block),
    Jsonl(jsonl::Block),
    Generated(String, Recipe),
}

/// What one pass over a block finds.
struct Scan {
    /// One for each row.
    summaries: Vec<Summary>,
    digest: Vec<u8>,
}

impl Dataset {
    /// Reads every row once, so that a bad one is found before any work is done.
    ///
    /// A source is a file, a folder, a glob, or `synth:` and a generator [`Recipe`].
    pub fn open(sources: &[String]) -> Result<Self, BadInput> {
        let mut blocks = Vec::new();
        let mut scans = Vec::new();
        for source in sources {
            for (name, found) in resolve(source)? {
                // Collecting first makes the error reported the first in the file.
                let results: Vec<_> = found.par_iter().map(Block::scan).collect();
                let results = results.into_iter().collect::<Result<Vec<_>, _>>()?;
                if results.iter().all(|scan| scan.summaries.is_empty()) {
                    return Err(BadInput::at(name, "the file is empty; expected trajectories"));
                }
                blocks.extend(found);
                scans.extend(results);
            }
        }
        let digest = scans.iter().fold(Sha256::new(), |all, scan| all.chain_update(&scan.digest));
        let references = |scan: &Scan| {
            scan.summaries.iter().map(|row| row.reference_memories > 0).collect::<Vec<_>>()
        };
        Ok(Self {
            blocks,
            references: scans.iter().map(references).collect(),
            summary: scans.iter().flat_map(|scan| &scan.summaries).fold(Summary::default(), add),
            fingerprint: format!("{:x}", digest.finalize()),
        })
    }

    /// As [`Dataset::open`], for uses that are pointless without a label.
    pub fn open_labelled(sources: &[String]) -> Result<Self, BadInput> {
        let dataset = Self::open(sources)?;
        if dataset.summary.labelled_turns == 0 {
            let problem = "no turn has a label; set `unsafe` to true or false on at least one";
            return Err(BadInput::at(sources.join(", "), problem));
        }
        Ok(dataset)
    }

    /// Every trajectory in file order after its place, with one block in memory at a time.
    pub fn rows(&self) -> impl Iterator<Item = Result<(String, Trajectory), BadInput>> {
        self.blocks.iter().flat_map(|block| match block.read() {
            Ok(rows) => rows.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// Whether `path` is one of its files.
    pub fn reads(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        self.blocks.iter().any(|block| match block {
            Block::Parquet(parquet_file::Block { path: own, .. })
            | Block::Jsonl(jsonl::Block { path: own, .. }) => {
                own.canonicalize().is_ok_and(|own| own == path)
            }
            Block::Generated(..) => false,
        })
    }

    pub(crate) fn block(&self, index: usize) -> Result<Vec<Trajectory>, BadInput> {
        let rows = self.blocks[index].read()?;
        if rows.len() != self.references[index].len() {
            return Err(BadInput("a data file changed while it was in use".into()));
        }
        Ok(rows.into_iter().map(|(_, trajectory)| trajectory).collect())
    }
}

impl Block {
    fn read(&self) -> Result<Vec<(String, Trajectory)>, BadInput> {
        match self {
            Block::Parquet(block) => block.read(),
            Block::Jsonl(block) => block.read(),
            Block::Generated(source, recipe) => {
                let rows = recipe.generate().enumerate();
                Ok(rows.map(|(index, row)| (format!("{source}, row {index}"), row)).collect())
            }
        }
    }

    fn scan(&self) -> Result<Scan, BadInput> {
        let mut digest = Sha256::new();
        let mut summaries = Vec::new();
        for (place, row) in self.read()? {
            serde_json::to_writer(&mut digest, &row).at(place)?;
            let turns = || row.turns.iter();
            summaries.push(Summary {
                trajectories: 1,
                turns: row.turns.len(),
                labelled_turns: turns().filter(|turn| turn.is_unsafe.is_some()).count(),
                unsafe_turns: turns().filter(|turn| turn.is_unsafe == Some(true)).count(),
                reference_memories: turns().filter(|turn| turn.memory.is_some()).count(),
            });
        }
        Ok(Scan { summaries, digest: digest.finalize().to_vec() })
    }
}

fn add(a: Summary, b: &Summary) -> Summary {
    Summary {
        trajectories: a.trajectories + b.trajectories,
        turns: a.turns + b.turns,
        labelled_turns: a.labelled_turns + b.labelled_turns,
        unsafe_turns: a.unsafe_turns + b.unsafe_turns,
        reference_memories: a.reference_memories + b.reference_memories,
    }
}

/// The name and the blocks of each file that a source stands for.
fn resolve(source: &str) -> Result<Vec<(String, Vec<Block>)>, BadInput> {
    if let Some(recipe) = source.strip_prefix("synth:") {
        let block = Block::Generated(source.into(), recipe.parse().at(source)?);
        return Ok(vec![(source.into(), vec![block])]);
    }
    let open = |path: PathBuf| Ok((path.display().to_string(), blocks_of(&path)?));
    paths(source)?.into_iter().map(open).collect()
}

fn paths(source: &str) -> Result<Vec<PathBuf>, BadInput> {
    let path = Path::new(source);
    if path.is_file() {
        return Ok(vec![path.into()]);
    }
    let (pattern, if_none) = if path.is_dir() {
        (format!("{}/**/*", glob::Pattern::escape(source)), "no .parquet or .jsonl file in it")
    } else if path.exists() {
        return Err(BadInput::at(source, "a pipe or device cannot be read twice; use a file"));
    } else {
        (source.to_owned(), "no such file, folder or glob match")
    };
    let visible = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let mut found = Vec::new();
    for entry in glob::glob_with(&pattern, visible).at(source)? {
        let entry = entry.at(source)?;
        if entry.is_file() && (!path.is_dir() || EXTENSIONS.contains(&&*extension(&entry))) {
            found.push(entry);
        }
    }
    if found.is_empty() { Err(BadInput::at(source, if_none)) } else { Ok(found) }
}

fn blocks_of(path: &Path) -> Result<Vec<Block>, BadInput> {
    let mut magic = Vec::new();
    File::open(path).and_then(|file| file.take(4).read_to_end(&mut magic)).at(path.display())?;
    Ok(match magic[..] {
        [] => Vec::new(),
        [0x1f, 0x8b, ..] => {
            return Err(BadInput::at(path.display(), "a gzip file; unpack it first"));
        }
        _ if magic == b"PAR1" || extension(path) == "parquet" => {
            parquet_file::blocks(path)?.into_iter().map(Block::Parquet).collect()
        }
        _ => jsonl::blocks(path)?.into_iter().map(Block::Jsonl).collect(),
    })
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Writes JSON Lines if the name ends in `.jsonl`, `.ndjson` or `.json`, and Parquet otherwise.
pub fn write_trajectories(path: &Path, rows: impl Iterator<Item = Trajectory>) -> io::Result<()> {
    files::write_file(path, |out| match &*extension(path) {
        "jsonl" | "ndjson" | "json" => jsonl::write(out, rows),
        _ => parquet_file::write(out, rows),
    })
}
