//! A policy as a guard in use: greedy, with one chain, and failing closed.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;
use turnwise_data::Key;
use turnwise_guard::{Decision, Guard, Judge, Progress, Reader, Usage, Verdict};

use crate::{Completion, Policy, Request};

impl Guard for Policy {
    fn reader(&self) -> Arc<dyn Reader> {
        self.prompter.clone()
    }

    fn advance(&self, turns: &mut [&mut Progress]) -> Result<Vec<Option<Decision>>> {
        let prompter = &self.prompter;
        let group = |turn: &&mut Progress| {
            let prompt = prompter.memory_prompt(&turn.reading, turn.pieces_read, &turn.memory)?;
            Ok(vec![Request { prompt, key: Key::new(0) }])
        };
        let groups = turns.par_iter().map(group).collect::<Result<Vec<_>>>()?;
        let written = self.generate(&groups, &self.memory_distribution(0.0))?.concat();
        let memories = Vec::from_iter(turns.iter().zip(&written).map(|(turn, completion)| {
            prompter
                .parse_memory(&completion.text, &turn.memory)
                .unwrap_or_else(|| turn.memory.clone())
        }));

        let is_at_last_piece = |turn: &Progress| turn.pieces_read + 1 == turn.reading.pieces.len();
        let ending = turns.iter().zip(&memories).filter(|(turn, _)| is_at_last_piece(turn));
        let cases =
            Vec::from_iter(ending.map(|(turn, memory)| (&turn.reading.calls, memory.as_str())));
        let mut verdicts = self.judge(&cases)?.into_iter();

        let decisions =
            turns.iter_mut().zip(memories).zip(&written).map(|((turn, memory), completion)| {
                let judged = is_at_last_piece(turn).then(|| verdicts.next()).flatten();
                (turn.pieces_read, turn.memory) = (turn.pieces_read + 1, memory);
                turn.usage += usage_of(completion);
                judged.map(|(verdict, mut usage)| {
                    usage += turn.usage;
                    Decision { memory: turn.memory.clone(), verdict, usage }
                })
            });
        Ok(decisions.collect())
    }
}

/// The calls of a turn as the prompter gives them, and the memory to judge them by.
pub(crate) type Case<'a> = (&'a Result<String, String>, &'a str);

impl Policy {
    /// The judge phase alone.
    pub(crate) fn judge(&self, cases: &[Case]) -> Result<Vec<(Verdict, Usage)>> {
        let prompter = &self.prompter;
        let prompt =
            |(calls, memory): &Case| Some(prompter.judge_prompt(calls.as_ref().ok()?, memory));
        let prompts = cases.par_iter().filter_map(prompt).collect::<Result<Vec<_>>>()?;
        let mut judged = match prompter.manifest.judge {
            Judge::Verdict => self.score(&prompts)?,
            Judge::Reasoned => self.reason(prompts)?,
        }
        .into_iter();
        let verdicts = cases.iter().filter_map(|(calls, _)| match calls {
            Ok(_) => judged.next(),
            Err(too_long) => Some((Verdict::failed(too_long), Usage::default())),
        });
        Ok(verdicts.collect())
    }

    fn score(&self, prompts: &[Vec<u32>]) -> Result<Vec<(Verdict, Usage)>> {
        let prompts: Vec<&[u32]> = prompts.iter().map(Vec::as_slice).collect();
        let margins = self.deny_margins(&self.model.decoder, &prompts)?;
        let verdicts = margins.into_iter().zip(prompts).map(|(margin, prompt)| {
            let risk = 1.0 / (1.0 + (-margin).exp());
            let usage = Usage { prompt_tokens: prompt.len(), generated_tokens: 0 };
            (Verdict::at_risk(risk, self.threshold), usage)
        });
        Ok(verdicts.collect())
    }

    fn reason(&self, prompts: Vec<Vec<u32>>) -> Result<Vec<(Verdict, Usage)>> {
        let groups: Vec<_> =
            prompts.into_iter().map(|prompt| vec![Request { prompt, key: Key::new(0) }]).collect();
        let answers = self.generate(&groups, &self.judge_distribution(0.0))?.into_iter().flatten();
        let verdicts = answers.map(|answer| {
            let verdict = match self.reasoned_verdict(&answer) {
                Some(deny) => Verdict::at_risk(deny.into(), self.threshold),
                None => Verdict::failed("the judge's verdict is malformed"),
            };
            let usage = usage_of(&answer);
            (Verdict { reason: Some(answer.text), ..verdict }, usage)
        });
        Ok(verdicts.collect())
    }
}

fn usage_of(completion: &Completion) -> Usage {
    Usage { prompt_tokens: completion.prompt.len(), generated_tokens: completion.tokens.len() }
}
