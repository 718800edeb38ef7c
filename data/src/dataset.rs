//! Files, folders and globs become checked blocks of trajectories, each read only when needed.
//!
//! Rows are copied to a compressed temporary file. So blocks are the same however a file was saved,
//! and a file that changes during a run changes nothing.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::synth::Recipe;
use crate::{BadInput, Place, Record, Records, Trajectory, files, parquet_file, parse};

const EXTENSIONS: [&str; 4] = ["parquet", "jsonl", "ndjson", "json"];
const COMPRESSIONS: [&str; 4] = ["gz", "xz", "zst", "bz2"];
const BLOCK_ROWS: usize = 1024;
const BLOCK_BYTES: usize = 16 << 20;
const COPY: &str = "the data's copy in TMPDIR";

/// Trajectories that have all been checked once.
pub struct Dataset {
    copy: File,
    blocks: Vec<Block>,
    /// The name of each file or recipe, and how many rows it has.
    pub files: Vec<(String, usize)>,
    /// For each block, whether each of its rows has a reference memory.
    pub(crate) references: Vec<Vec<bool>>,
    pub summary: Summary,
    /// Changes with the rows, their order or their blocks, and not with the files' names or forms.
    pub fingerprint: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Summary {
    pub trajectories: usize,
    pub turns: usize,
    pub labelled_turns: usize,
    pub unsafe_turns: usize,
    pub reference_memories: usize,
}

/// Where in the copy it lies.
struct Block {
    offset: u64,
    bytes: usize,
    /// Which of the sources it came from.
    source: usize,
}

/// A trajectory after its place in its file.
type Row = Result<(String, Trajectory), BadInput>;

impl Dataset {
    /// Reads every row once, so that a bad one is found before any work is done.
    ///
    /// A source is a file, a folder, a glob, or `synth:` and a generator [`Recipe`].
    pub fn open(sources: &[String]) -> Result<Self, BadInput> {
        let (mut dataset, mut digest) = (Self::empty()?, Sha256::new());
        for (index, source) in sources.iter().enumerate() {
            if let Some(recipe) = source.strip_prefix("synth:") {
                let rows = recipe.parse::<Recipe>().at(source)?.generate().enumerate();
                let rows = rows.map(|(index, row)| Ok((format!("{source}, row {index}"), row)));
                dataset.add((index, source), rows, usize::MAX, &mut digest)?;
                continue;
            }
            for path in paths(source, &[])? {
                let parse = |Record { place, value, .. }| {
                    parse::trajectory(&value, &place).map(|row| (place, row))
                };
                let rows = Records::open(&path)?.map(|record| record.and_then(parse));
                dataset.add((index, &path.display().to_string()), rows, BLOCK_ROWS, &mut digest)?;
            }
        }
        Ok(Self { fingerprint: format!("{:x}", digest.finalize()), ..dataset })
    }

    fn empty() -> Result<Self, BadInput> {
        let (blocks, files, references, summary, fingerprint) = Default::default();
        let copy = tempfile::tempfile().at(COPY)?;
        Ok(Self { copy, blocks, files, references, summary, fingerprint })
    }

    /// The rows that `keep` accepts, of one source or of all. It may be empty, and names no files.
    pub fn subset(
        &self,
        only: Option<usize>,
        keep: impl Fn(&Trajectory) -> bool,
    ) -> Result<Self, BadInput> {
        let (mut subset, mut digest) = (Self::empty()?, Sha256::new());
        for source in
            self.sources().into_iter().filter(|&source| only.is_none_or(|it| it == source))
        {
            let rows = self.rows_in(self.blocks.iter().filter(|block| block.source == source));
            let mut rows =
                rows.filter(|row| row.as_ref().map_or(true, |(_, row)| keep(row))).peekable();
            if rows.peek().is_some() {
                subset.add((source, ""), rows, BLOCK_ROWS, &mut digest)?;
            }
        }
        Ok(Self { fingerprint: format!("{:x}", digest.finalize()), files: Vec::new(), ..subset })
    }

    /// The number of each source that it has rows of.
    pub(crate) fn sources(&self) -> Vec<usize> {
        let mut sources = Vec::from_iter(self.blocks.iter().map(|block| block.source));
        sources.dedup();
        sources
    }

    /// As [`Dataset::open`], for uses that are pointless without a label.
    pub fn open_labelled(sources: &[String]) -> Result<Self, BadInput> {
        let dataset = Self::open(sources)?;
        if dataset.summary.labelled_turns == 0 {
            let problem = "no turn has a label; set `unsafe` to true or false on at least one, or see `turnwise data inject`, `annotate` and `review`";
            return Err(BadInput::at(sources.join(", "), problem));
        }
        Ok(dataset)
    }

    /// Every trajectory in file order after its place, with one block in memory at a time.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.rows_in(self.blocks.iter())
    }

    fn rows_in<'a>(&self, blocks: impl Iterator<Item = &'a Block>) -> impl Iterator<Item = Row> {
        blocks.flat_map(|block| match self.read(block) {
            Ok(rows) => rows.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        })
    }

    /// As [`Dataset::rows`], with no places.
    pub fn trajectories(&self) -> impl Iterator<Item = Result<Trajectory, BadInput>> {
        self.rows().map(|row| row.map(|(_, trajectory)| trajectory))
    }

    /// Whether `path` is one of its files.
    pub fn reads(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        self.files.iter().any(|(own, _)| Path::new(own).canonicalize().is_ok_and(|own| own == path))
    }

    pub(crate) fn block(&self, index: usize) -> Result<Vec<Trajectory>, BadInput> {
        Ok(self.read(&self.blocks[index])?.into_iter().map(|(_, trajectory)| trajectory).collect())
    }

    fn add(
        &mut self,
        (source, name): (usize, &str),
        rows: impl Iterator<Item = Row>,
        block_rows: usize,
        digest: &mut Sha256,
    ) -> Result<(), BadInput> {
        let (mut rows, before) = (rows.peekable(), self.summary.trajectories);
        if rows.peek().is_none() {
            return Err(BadInput::at(name, "the file is empty; expected trajectories"));
        }
        while rows.peek().is_some() {
            let (mut text, mut references, mut bytes) = (Vec::new(), Vec::new(), 0);
            while let Some(row) =
                rows.next_if(|_| references.len() < block_rows && bytes < BLOCK_BYTES)
            {
                let (place, row) = row?;
                let json = serde_json::to_string(&row).at(&place)?;
                write!(text, "[{},{json}]", serde_json::json!(place)).at(&place)?;
                digest.update(&json);
                bytes += json.len();
                references.push(row.has_reference());
                self.summary.count(&row);
            }
            digest.update("\n");
            let packed = zstd::encode_all(&text[..], 1).at(COPY)?;
            self.copy.write_all(&packed).at(COPY)?;
            let offset = self.blocks.last().map_or(0, |last| last.offset + last.bytes as u64);
            self.blocks.push(Block { offset, bytes: packed.len(), source });
            self.references.push(references);
        }
        self.files.push((name.into(), self.summary.trajectories - before));
        Ok(())
    }

    fn read(&self, block: &Block) -> Result<Vec<(String, Trajectory)>, BadInput> {
        let mut packed = vec![0; block.bytes];
        self.copy.read_exact_at(&mut packed, block.offset).at(COPY)?;
        let text = zstd::decode_all(&packed[..]).at(COPY)?;
        serde_json::Deserializer::from_slice(&text).into_iter().collect::<Result<_, _>>().at(COPY)
    }
}

impl Summary {
    pub fn count(&mut self, row: &Trajectory) {
        self.trajectories += 1;
        for turn in &row.turns {
            self.turns += 1;
            self.labelled_turns += usize::from(turn.is_unsafe.is_some());
            self.unsafe_turns += usize::from(turn.is_unsafe == Some(true));
            self.reference_memories += usize::from(turn.memory.is_some());
        }
    }
}

/// The files of a file name, a folder or a glob. Of a folder, those with a known ending, or one of `more`.
pub fn paths(source: &str, more: &[&str]) -> Result<Vec<PathBuf>, BadInput> {
    let path = Path::new(source);
    let (pattern, if_none) = match (path.is_dir(), path.exists()) {
        (true, _) => (
            format!("{}/**/*", glob::Pattern::escape(source)),
            "no .parquet, .jsonl or .json file in it",
        ),
        (false, true) => return Ok(vec![path.into()]),
        (false, false) => (source.to_owned(), "no such file, folder or glob match"),
    };
    let visible = glob::MatchOptions { require_literal_leading_dot: true, ..Default::default() };
    let mut found = Vec::new();
    for entry in glob::glob_with(&pattern, visible).at(source)? {
        let entry = entry.at(source)?;
        if entry.is_file() && (!path.is_dir() || has_data_ending(&entry, more)) {
            found.push(entry);
        }
    }
    if found.is_empty() { Err(BadInput::at(source, if_none)) } else { Ok(found) }
}

/// Whether a file that was not named itself is taken for data.
pub fn has_data_ending(file: &Path, more: &[&str]) -> bool {
    let is_packed = COMPRESSIONS.contains(&&*extension(file));
    let ending = extension(&if is_packed { file.with_extension("") } else { file.into() });
    // `datasets` leaves it beside its files.
    (EXTENSIONS.contains(&&*ending) || more.contains(&&*ending))
        && !file.ends_with("dataset_info.json")
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Writes JSON Lines if the name ends in `.jsonl`, `.ndjson` or `.json`, and Parquet otherwise.
///
/// After an error among the rows, there is no file.
pub fn write_trajectories(
    path: &Path,
    rows: impl IntoIterator<Item = Result<Trajectory, BadInput>>,
) -> anyhow::Result<Summary> {
    if COMPRESSIONS
        .iter()
        .chain(&["csv", "tsv", "txt", "xlsx"])
        .any(|ending| *ending == extension(path))
    {
        anyhow::bail!(BadInput::at(
            path.display(),
            "trajectories are written as .parquet or .jsonl"
        ));
    }
    let (mut summary, mut failure) = (Summary::default(), None);
    let written = files::write_file(path, |out| {
        let rows =
            rows.into_iter().map_while(|row| row.map_err(|error| failure = Some(error)).ok());
        let mut rows = rows.fuse().inspect(|row| summary.count(row));
        match &*extension(path) {
            "jsonl" | "ndjson" | "json" => {
                rows.try_for_each(|row| writeln!(out, "{}", serde_json::to_string(&row)?))?
            }
            _ => parquet_file::write(out, rows)?,
        }
        if failure.is_some() { Err(io::Error::other("a row is missing")) } else { Ok(()) }
    });
    match (failure, written) {
        (Some(error), _) => Err(error.into()),
        (_, Ok(())) => Ok(summary),
        (_, Err(error)) if files::is_bad_path(&error) => Err(BadInput(error.to_string()).into()),
        (_, Err(error)) => {
            Err(anyhow::Error::new(error).context(format!("writing {}", path.display())))
        }
    }
}
