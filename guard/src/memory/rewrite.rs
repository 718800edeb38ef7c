//! Memories that the policy writes again as a whole.

use super::{Answer, Length, Memory, PieceOf, Update, written};
use crate::Prompter;

pub struct Rewrite;

impl Memory for Rewrite {
    fn update(&self, prompter: &Prompter, _: PieceOf, previous: &str, answer: &Answer) -> Update {
        // To keep a long memory costs what writing it did, or else it would pay never to add to one.
        let rewritten = answer
            .completion()
            .filter(|completion| !prompter.manifest.prompts.means_unchanged(&completion.text));
        let length = rewritten.map(|completion| Length {
            tokens: completion.length(),
            characters: completion.text.trim().chars().count(),
        });
        written::update(prompter, previous, answer, str::to_owned, |_| length)
    }
}
