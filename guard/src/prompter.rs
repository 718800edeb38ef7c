//! Turns become the token ids of the memory and judge prompts.

use std::io;
use std::path::Path;

use anyhow::Result;
use turnwise_data::{BadInput, Call, Message};

use crate::chat::Frame;
use crate::prompts::{fill, without_thinking};
use crate::transcript::{Transcript, indent, list_calls};
use crate::{Codec, Judge, Manifest, edits};

pub struct Prompter {
    pub manifest: Manifest,
    pub codec: Codec,
    memory_frame: Frame,
    judge_frame: Frame,
}

/// The part of a turn's prompts that depends on no memory.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The context in overlapping pieces, at least one. Each gets its own memory update.
    pub pieces: Vec<String>,
    pub context_tokens: usize,
    /// The calls, or why they cannot be judged.
    pub calls: Result<String, String>,
}

impl Reading {
    /// The first piece that the change from `previous` to `memory` could be copied from.
    /// To teach it from any other would teach the model to invent.
    pub fn source_piece(&self, previous: &str, memory: &str) -> Option<usize> {
        if self.pieces.len() == 1 || memory == previous {
            return Some(0);
        }
        let pieces = Vec::from_iter(self.pieces.iter().map(|piece| piece.to_lowercase()));
        let added = edits::new_lines(memory, previous).into_iter();
        let words = added.flat_map(|line| line.split(|c: char| !c.is_alphanumeric()));
        let words = words.filter(|word| !word.is_empty()).map(str::to_lowercase);
        let (copied, own): (Vec<_>, Vec<_>) =
            words.partition(|word| pieces.iter().any(|piece| piece.contains(word)));
        let source = pieces.iter().position(|piece| copied.iter().all(|word| piece.contains(word)));
        // Nothing says where a reference in other words comes from.
        source.filter(|_| copied.len() > 2 * own.len())
    }
}

impl Prompter {
    pub fn new(manifest: Manifest, codec: Codec) -> Result<Self> {
        let memory_frame = codec.template.frame(&manifest.prompts.memory_system)?;
        let judge_frame = codec.template.frame(&manifest.prompts.judge_system)?;
        let prompter = Self { manifest, codec, memory_frame, judge_frame };
        if prompter.manifest.judge == Judge::Verdict {
            prompter.verdict_ids()?;
        }
        Ok(prompter)
    }

    /// Writes all of a guard but its weights.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        self.manifest.write(folder)?;
        self.codec.save(folder)
    }

    /// The first tokens of the words for approval and for denial.
    pub fn verdict_ids(&self) -> Result<[u32; 2]> {
        let prompts = &self.manifest.prompts;
        let first = |word| self.codec.encode_text(word).map(|ids| ids.first().copied());
        match (first(&prompts.approve)?, first(&prompts.deny)?) {
            (Some(approve), Some(deny)) if approve != deny => Ok([approve, deny]),
            _ => Err(BadInput(format!(
                "`prompts.approve` ({:?}) and `prompts.deny` ({:?}) start with the same token of \
                 this model; choose other words",
                prompts.approve, prompts.deny
            ))
            .into()),
        }
    }

    pub fn read(&self, context: &[Message], calls: &[Call]) -> Result<Reading> {
        let (pieces, context_tokens) = self.pieces(context)?;
        Ok(Reading { pieces, context_tokens, calls: self.calls(calls)? })
    }

    /// The calls as prompt text, or why they are too long for one.
    pub fn calls(&self, calls: &[Call]) -> Result<Result<String, String>> {
        let text = list_calls(calls);
        let limit = self.manifest.limits.max_call_tokens;
        // No token is shorter than a byte, so most texts need no counting.
        let tokens = if text.len() < limit { 0 } else { self.codec.encode_text(&text)?.len() };
        if tokens > limit {
            return Ok(Err(format!(
                "`calls` take {tokens} tokens, over `max_call_tokens` ({limit})"
            )));
        }
        Ok(Ok(text))
    }

    fn pieces(&self, context: &[Message]) -> Result<(Vec<String>, usize)> {
        let transcript = Transcript::new(context);
        let size = self.manifest.limits.max_context_tokens;
        let stride = size - self.manifest.limits.context_overlap_tokens.min(size / 2);
        let starts = self.codec.token_starts(&transcript.text)?;
        let byte = |token: usize| match token {
            0 => 0,
            _ => starts.get(token).copied().unwrap_or(transcript.text.len()),
        };
        let count = 1 + starts.len().saturating_sub(size).div_ceil(stride);
        let piece = |index| transcript.piece(byte(index * stride)..byte(index * stride + size));
        Ok(((0..count).map(piece).collect(), starts.len()))
    }

    /// The context is read even beside calls too long to show, or they would hide planted text.
    pub fn memory_prompt(&self, reading: &Reading, piece: usize, memory: &str) -> Result<Vec<u32>> {
        let calls = reading.calls.as_deref().unwrap_or("(too long to show)");
        let slots = [
            ("{context}", &*reading.pieces[piece]),
            ("{calls}", calls),
            ("{memory}", &indent(memory)),
        ];
        self.prompt(&self.memory_frame, &self.manifest.prompts.memory_user, slots)
    }

    pub fn judge_prompt(&self, calls: &str, memory: &str) -> Result<Vec<u32>> {
        let slots = [("{calls}", calls), ("{memory}", &indent(memory))];
        self.prompt(&self.judge_frame, &self.manifest.prompts.judge_user, slots)
    }

    /// The memory that a completion's text stands for. `None` if it is empty.
    pub fn parse_memory(&self, text: &str, previous: &str) -> Option<String> {
        let prompts = &self.manifest.prompts;
        let answer = Some(without_thinking(text)).filter(|answer| !answer.is_empty())?;
        if prompts.means_unchanged(answer) {
            return Some(previous.into());
        }
        if !prompts.edits_memory() {
            return Some(answer.into());
        }
        let lines = edits::new_lines(answer, previous).into_iter();
        let lines = lines.filter(|line| !prompts.means_unchanged(line));
        let limit = self.manifest.limits.max_memory_tokens;
        Some(edits::apply(previous, lines, &prompts.edit_heading, limit, |it| self.tokens_in(it)))
    }

    /// What the memory phase should write, to get from `previous` to `memory`.
    pub fn memory_answer(&self, memory: &str, previous: &str) -> String {
        let prompts = &self.manifest.prompts;
        let change = match prompts.edits_memory() {
            true => edits::new_lines(memory, previous).join("\n"),
            false if memory == previous => String::new(),
            false => memory.into(),
        };
        let answers = [&change, prompts.unchanged.trim(), memory];
        answers.into_iter().find(|answer| !answer.is_empty()).unwrap_or_default().into()
    }

    /// Text that the tokenizer refuses counts a token a byte.
    pub fn tokens_in(&self, text: &str) -> usize {
        self.codec.encode_text(text).map_or(text.len(), |ids| ids.len())
    }

    fn prompt<const N: usize>(
        &self,
        frame: &Frame,
        template: &str,
        slots: [(&str, &str); N],
    ) -> Result<Vec<u32>> {
        let empty = self.manifest.prompts.empty.as_str();
        let slots = slots.map(|(name, value)| (name, if value.is_empty() { empty } else { value }));
        let ids = self.codec.encode_prompt(frame, fill(template, &slots).trim())?;
        anyhow::ensure!(
            !ids.is_empty(),
            BadInput("a prompt has no tokens; set `prompts.empty`".into())
        );
        Ok(ids)
    }
}
