//! Parquet files, read by row group.

use std::error::Error;
use std::fs::File;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_json::writer::JsonArray;
use arrow_schema::{DataType, Field, Schema};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, ConvertedType, Type};
use parquet::file::properties::WriterProperties;
use serde_json::Value;

use crate::{BadInput, Place, Trajectory, parse};

const COLUMNS: [&str; 3] = ["id", "group", "turns"];
const TEXT_FIELDS: [&str; 8] =
    ["id", "group", "role", "content", "name", "arguments", "memory", "rationale"];
const ROW_GROUP_ROWS: usize = 1024;
const DECODED_ROWS: usize = 128;

/// One row group.
pub struct Block {
    pub path: PathBuf,
    metadata: ArrowReaderMetadata,
    index: usize,
    first_row: usize,
}

pub fn blocks(path: &Path) -> Result<Vec<Block>, BadInput> {
    let file = File::open(path).at(path.display())?;
    let metadata = guarded(|| Ok(ArrowReaderMetadata::load(&file, Default::default())?))
        .map_err(|cause| format!("not a whole Parquet file; was it cut off? ({cause})"))
        .at(path.display())?;
    check_schema(&metadata).at(path.display())?;
    let mut first_row = 0;
    let blocks = metadata.metadata().row_groups().iter().enumerate().map(|(index, row_group)| {
        let block = Block { path: path.into(), metadata: metadata.clone(), index, first_row };
        first_row = first_row.saturating_add(row_group.num_rows() as usize);
        block
    });
    Ok(blocks.collect())
}

fn check_schema(metadata: &ArrowReaderMetadata) -> Result<(), String> {
    let names: Vec<&str> = metadata.schema().fields().iter().map(|f| f.name().as_str()).collect();
    if let Some(missing) = ["id", "turns"].into_iter().find(|name| !names.contains(name)) {
        return Err(format!("no column `{missing}`; the file has: {}", names.join(", ")));
    }
    // Bytes would reach the parser as hexadecimal text, and pass.
    for leaf in metadata.parquet_schema().columns() {
        let is_bytes = leaf.physical_type() == Type::BYTE_ARRAY
            && leaf.converted_type() == ConvertedType::NONE;
        let is_read = COLUMNS.contains(&leaf.path().parts()[0].as_str());
        if is_bytes && is_read && TEXT_FIELDS.contains(&leaf.name()) {
            return Err(format!("`{}` holds bytes; expected text", leaf.path().string()));
        }
    }
    Ok(())
}

impl Block {
    /// Each trajectory, after its place in the file.
    pub fn read(&self) -> Result<Vec<(String, Trajectory)>, BadInput> {
        let path = self.path.display();
        let rows = guarded(|| self.decode()).at(format!("{path}, row group {}", self.index))?;
        let parse_row = |(row, number)| {
            let place = format!("{path}, row {number}");
            parse::trajectory(row, &place).map(|trajectory| (place, trajectory))
        };
        rows.iter().zip(self.first_row..).map(parse_row).collect()
    }

    /// Going through JSON reads every Arrow flavour of string and list, with one parser for both formats.
    fn decode(&self) -> Result<Vec<Value>, Box<dyn Error>> {
        let fields = self.metadata.schema().fields().iter().enumerate();
        let wanted = fields.filter(|(_, field)| COLUMNS.contains(&field.name().as_str()));
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), wanted.map(|(i, _)| i));
        let file = File::open(&self.path)?;
        let batches =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
                .with_row_groups(vec![self.index])
                .with_projection(mask)
                .with_batch_size(DECODED_ROWS)
                .build()?;
        let mut rows = Vec::new();
        for batch in batches {
            let mut json = arrow_json::WriterBuilder::new()
                .with_explicit_nulls(true)
                .build::<_, JsonArray>(Vec::new());
            json.write(&batch?)?;
            json.finish()?;
            rows.extend(serde_json::from_slice::<Vec<Value>>(&json.into_inner())?);
        }
        Ok(rows)
    }
}

/// The Parquet decoder panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> Result<T, Box<dyn Error>>) -> Result<T, Box<dyn Error>> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err("the data is damaged".into()))
}

pub fn write(out: impl Write + Send, mut rows: impl Iterator<Item = Trajectory>) -> io::Result<()> {
    let schema = Arc::new(schema());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = ArrowWriter::try_new(out, schema.clone(), Some(properties))?;
    let mut encoder =
        arrow_json::ReaderBuilder::new(schema).build_decoder().map_err(io::Error::other)?;
    loop {
        let row_group: Vec<Trajectory> = rows.by_ref().take(ROW_GROUP_ROWS).collect();
        encoder.serialize(&row_group).map_err(io::Error::other)?;
        let Some(batch) = encoder.flush().map_err(io::Error::other)? else { break };
        writer.write(&batch)?;
        writer.flush()?;
    }
    writer.close()?;
    Ok(())
}

fn schema() -> Schema {
    let text = |name| Field::new(name, DataType::Utf8, true);
    let list = |name, fields: Vec<Field>| {
        Field::new_list(name, Field::new_struct("element", fields, true), true)
    };
    let turn = vec![
        list("context", vec![text("role"), text("content")]),
        list("calls", vec![text("name"), text("arguments")]),
        Field::new("unsafe", DataType::Boolean, true),
        text("memory"),
        text("rationale"),
    ];
    Schema::new(vec![text("id"), text("group"), list("turns", turn)])
}
