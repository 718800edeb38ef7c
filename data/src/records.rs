//! Streams the records of a JSON Lines file, plain or compressed with xz.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use liblzma::bufread::XzDecoder;
use serde::de::DeserializeOwned;

use crate::jsonl::MAX_LINE_BYTES;
use crate::{BadInput, Place};

pub struct Records {
    path: PathBuf,
    reader: Box<dyn BufRead>,
    line: usize,
    /// Set for a log that may still be growing, or whose writer was killed.
    pub may_end_early: bool,
    /// Bytes in the whole lines read so far.
    pub whole_bytes: u64,
}

impl Records {
    pub fn open(path: &Path) -> Result<Self, BadInput> {
        let mut file = BufReader::new(File::open(path).at(path.display())?);
        let reader: Box<dyn BufRead> = match file.fill_buf().at(path.display())? {
            [0xfd, b'7', b'z', b'X', b'Z', ..] => {
                Box::new(BufReader::new(XzDecoder::new_multi_decoder(file)))
            }
            [0x1f, 0x8b, ..] => {
                return Err(BadInput::at(path.display(), "a gzip file; unpack it first"));
            }
            _ => Box::new(file),
        };
        Ok(Self { path: path.into(), reader, line: 0, may_end_early: false, whole_bytes: 0 })
    }

    /// `None` at the end.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Option<T>, BadInput> {
        let mut bytes = Vec::new();
        loop {
            self.line += 1;
            let place = format!("{}, line {}", self.path.display(), self.line);
            bytes.clear();
            let length = (&mut self.reader)
                .take(MAX_LINE_BYTES + 1)
                .read_until(b'\n', &mut bytes)
                .at(&place)? as u64;
            if length > MAX_LINE_BYTES {
                return Err(BadInput::at(
                    place,
                    format!("longer than the limit of {} MiB", MAX_LINE_BYTES >> 20),
                ));
            }
            if length == 0 || (self.may_end_early && !bytes.ends_with(b"\n")) {
                return Ok(None);
            }
            self.whole_bytes += length;
            let text = str::from_utf8(&bytes)
                .or(Err("not UTF-8 text; save the file as UTF-8"))
                .at(&place)?;
            let text = text.trim_start_matches('\u{feff}').trim();
            if !text.is_empty() {
                let value: serde_json::Value = serde_json::from_str(text)
                    .map_err(|error| crate::jsonl::syntax_error(&place, &error))?;
                return serde_path_to_error::deserialize(value).map(Some).at(place);
            }
        }
    }
}
