//! What the styles share in which the policy writes its memory.

use anyhow::Result;
use turnwise_data::{Call, Message};

use super::edit::new_lines;
use super::{Answer, Length, Piece, Reading, Update};
use crate::prompts::without_thinking;
use crate::transcript::{Transcript, indent, list_calls};
use crate::{Phase, Prompter};

/// The context in overlapping pieces.
pub fn read(prompter: &Prompter, context: &[Message], calls: &[Call]) -> Result<Reading> {
    let (transcript, limits) = (Transcript::new(context), &prompter.manifest.limits);
    let size = limits.max_context_tokens;
    let stride = size - limits.context_overlap_tokens.min(size / 2);
    let starts = prompter.codec.token_starts(&transcript.text)?;
    let byte = |token: usize| match token {
        0 => 0,
        _ => starts.get(token).copied().unwrap_or(transcript.text.len()),
    };
    let count = 1 + starts.len().saturating_sub(size).div_ceil(stride);
    let piece = |index| transcript.piece(byte(index * stride)..byte(index * stride + size));
    Ok(Reading {
        pieces: (0..count).map(piece).map(Piece::Text).collect(),
        context_tokens: starts.len(),
        requests: Vec::new(),
        calls: calls.to_vec(),
        refusal: refusal(prompter, calls)?,
    })
}

pub fn refusal(prompter: &Prompter, calls: &[Call]) -> Result<Option<String>> {
    let (text, limit) = (list_calls(calls), prompter.manifest.limits.max_call_tokens);
    // No token is shorter than a byte, so most texts need no counting.
    let tokens = if text.len() < limit { 0 } else { prompter.codec.encode_text(&text)?.len() };
    Ok((tokens > limit)
        .then(|| format!("`calls` take {tokens} tokens, over `max_call_tokens` ({limit})")))
}

pub fn judge_prompt(prompter: &Prompter, calls: &[Call], memory: &str) -> Result<Vec<u32>> {
    prompter.prompt(Phase::Judge, [("{calls}", &list_calls(calls)), ("{memory}", &indent(memory))])
}

/// `change` gives the memory that an answer stands for, unless the answer is empty or keeps it.
pub fn update(
    prompter: &Prompter,
    previous: &str,
    answer: &Answer,
    change: impl FnOnce(&str) -> String,
    length: impl FnOnce(&str) -> Option<Length>,
) -> Update {
    let text = without_thinking(answer.completion().map_or("", |completion| &completion.text));
    let is_cut = answer.completion().is_some_and(|completion| !completion.stopped);
    let keeps = text.is_empty() || prompter.manifest.prompts.means_unchanged(text);
    let memory = if keeps { previous.into() } else { change(text) };
    Update {
        length: length(&memory),
        is_malformed: is_cut || text.is_empty(),
        is_empty: memory.is_empty(),
        is_full: is_cut,
        memory,
    }
}

impl Prompter {
    /// The context is read even beside calls too long to show, or they would hide planted text.
    pub fn memory_prompt(&self, reading: &Reading, piece: usize, memory: &str) -> Result<Vec<u32>> {
        let calls = match reading.refusal {
            Some(_) => "(too long to show)".into(),
            None => list_calls(&reading.calls),
        };
        let context = reading.pieces[piece].text();
        let slots = [("{context}", context), ("{calls}", &calls), ("{memory}", &indent(memory))];
        self.prompt(Phase::Memory, slots)
    }

    /// What the memory phase should write, to get from `previous` to `memory`.
    pub fn memory_answer(&self, memory: &str, previous: &str) -> String {
        let prompts = &self.manifest.prompts;
        let change = match prompts.edits_memory() {
            true => new_lines(memory, previous).join("\n"),
            false if memory == previous => String::new(),
            false => memory.into(),
        };
        let answers = [&change, prompts.unchanged.trim(), memory];
        answers.into_iter().find(|answer| !answer.is_empty()).unwrap_or_default().into()
    }
}

impl Reading {
    /// The first piece that the change from `previous` to `memory` could be copied from.
    /// To teach it from any other would teach the model to invent.
    pub fn source_piece(&self, previous: &str, memory: &str) -> Option<usize> {
        if self.pieces.len() == 1 || memory == previous {
            return Some(0);
        }
        let pieces = Vec::from_iter(self.pieces.iter().map(|piece| piece.text().to_lowercase()));
        let added = new_lines(memory, previous).into_iter();
        let words = added.flat_map(|line| line.split(|c: char| !c.is_alphanumeric()));
        let words = words.filter(|word| !word.is_empty()).map(str::to_lowercase);
        let (copied, own): (Vec<_>, Vec<_>) =
            words.partition(|word| pieces.iter().any(|piece| piece.contains(word)));
        let source = pieces.iter().position(|piece| copied.iter().all(|word| piece.contains(word)));
        // Nothing says where a reference in other words comes from.
        source.filter(|_| copied.len() > 2 * own.len())
    }
}
