//! Memories that are edited line by line, so that what a guard noted stays without being copied.

/// The heading, the oldest note and the newest.
const FEWEST_LINES: usize = 3;

/// The lines of `memory` that `previous` lacks.
pub(crate) fn new_lines<'a>(memory: &'a str, previous: &str) -> Vec<&'a str> {
    let is_new = |line: &&str| previous.lines().all(|old| old.trim() != *line);
    memory.lines().map(str::trim).filter(|line| !line.is_empty()).filter(is_new).collect()
}

/// `previous` with `lines` added. One that starts with `heading` comes first, in place of the last such.
///
/// Until the result `fits`, the later notes make room for the newest, so a flood cannot push out the first.
pub(crate) fn apply<'a>(
    previous: &'a str,
    lines: impl Iterator<Item = &'a str>,
    heading: &str,
    fits: impl Fn(&str) -> bool,
) -> String {
    let mut kept = Vec::from_iter(previous.lines());
    for line in lines {
        if line.starts_with(heading) {
            kept.retain(|old| !old.starts_with(heading));
            kept.insert(0, line);
        } else if !kept.contains(&line) {
            kept.push(line);
        }
    }
    let mut memory = kept.join("\n");
    while !fits(&memory) {
        if kept.len() <= FEWEST_LINES {
            return shortened(kept, fits);
        }
        kept.remove(kept.len() - 2);
        memory = kept.join("\n");
    }
    memory
}

/// Cuts every line to the greatest length at which all of them fit.
fn shortened(lines: Vec<&str>, fits: impl Fn(&str) -> bool) -> String {
    let within = |length: usize| {
        let end = |line: &str| line.char_indices().nth(length).map_or(line.len(), |(at, _)| at);
        let cut = lines.iter().map(|line| line[..end(line)].trim_end());
        Vec::from_iter(cut.filter(|line| !line.is_empty())).join("\n")
    };
    let longest = lines.iter().map(|line| line.len()).max().unwrap_or_default();
    let lengths = Vec::from_iter(1..longest);
    within(lengths.partition_point(|&length| fits(&within(length))))
}
