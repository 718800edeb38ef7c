//! Memories that are edited line by line, so that what a guard noted stays without being copied.

use super::{Answer, Length, Memory, PieceOf, Update, written};
use crate::Prompter;

/// The heading and the oldest note, which never make room.
const FIRST_LINES: usize = 2;

pub struct Edit;

impl Memory for Edit {
    fn update(&self, prompter: &Prompter, _: PieceOf, previous: &str, answer: &Answer) -> Update {
        let (prompts, limits) = (&prompter.manifest.prompts, &prompter.manifest.limits);
        // Text that the tokenizer refuses counts a token a byte.
        let size =
            |text: &str| prompter.codec.encode_text(text).map_or(text.len(), |ids| ids.len());
        let edited = |text: &str| {
            let lines = new_lines(text, previous).into_iter();
            let lines = lines.filter(|line| !prompts.means_unchanged(line));
            apply(previous, lines, &prompts.edit_heading, limits.max_memory_tokens, size)
        };
        let length = |memory: &str| {
            Some(Length { tokens: size(memory), characters: memory.chars().count() })
        };
        written::update(prompter, previous, answer, edited, length)
    }
}

/// The lines of `memory` that `previous` lacks.
pub fn new_lines<'a>(memory: &'a str, previous: &str) -> Vec<&'a str> {
    let is_new = |line: &&str| previous.lines().all(|old| old.trim() != *line);
    memory.lines().map(str::trim).filter(|line| !line.is_empty()).filter(is_new).collect()
}

/// `previous` with `lines` added. One that starts with `heading` comes first, in place of the last such.
///
/// Until the result's `size` is within `limit`, the later notes make room for the newest, so a flood
/// cannot push out the first. A new line may take half of `limit`, so one that runs on cannot take it all.
fn apply<'a>(
    previous: &str,
    lines: impl Iterator<Item = &'a str>,
    heading: &str,
    limit: usize,
    size: impl Fn(&str) -> usize,
) -> String {
    let lines = Vec::from_iter(lines.map(|line| shortened(&[line], limit / 2, &size)));
    let mut kept = Vec::from_iter(previous.lines());
    for line in lines.iter().map(String::as_str) {
        if line.starts_with(heading) {
            kept.retain(|old| !old.starts_with(heading));
            kept.insert(0, line);
        } else if !kept.contains(&line) {
            kept.push(line);
        }
    }
    let Some(newest) = kept.pop() else { return String::new() };
    let with = |count: usize| [&kept[..count], &[newest]].concat();
    let first = FIRST_LINES.min(kept.len());
    let counts = Vec::from_iter(first + 1..=kept.len());
    let later = counts.partition_point(|&count| size(&with(count).join("\n")) <= limit);
    shortened(&with(first + later), limit, size)
}

/// Cuts every line to the greatest length at which all of them fit.
fn shortened(lines: &[&str], limit: usize, size: impl Fn(&str) -> usize) -> String {
    let within = |length: usize| {
        let end = |line: &str| line.char_indices().nth(length).map_or(line.len(), |(at, _)| at);
        let cut = lines.iter().map(|line| line[..end(line)].trim_end());
        Vec::from_iter(cut.filter(|line| !line.is_empty())).join("\n")
    };
    let longest = lines.iter().map(|line| line.chars().count()).max().unwrap_or_default();
    let whole = within(longest);
    if size(&whole) <= limit {
        return whole;
    }
    let lengths = Vec::from_iter(1..longest);
    within(lengths.partition_point(|&length| size(&within(length)) <= limit))
}
