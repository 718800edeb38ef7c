//! A policy as a guard in use: greedy, with one chain, and failing closed.

use anyhow::Result;
use rayon::prelude::*;
use turnwise_data::Key;
use turnwise_guard::{Check, Decision, Guard, Judge, Usage, Verdict};

use crate::{Completion, Policy, Request};

impl Guard for Policy {
    fn check(&self, checks: &[Check]) -> Vec<Decision> {
        self.decide(checks).unwrap_or_else(|error| {
            let denial = |check: &Check| Decision {
                memory: check.memory.into(),
                verdict: Verdict::failed(format!("{error:#}")),
                usage: Usage::default(),
            };
            checks.iter().map(denial).collect()
        })
    }
}

/// The calls of a turn as the prompter gives them, and the memory to judge them by.
pub(crate) type Case<'a> = (&'a Result<String, String>, &'a str);

impl Policy {
    fn decide(&self, checks: &[Check]) -> Result<Vec<Decision>> {
        let prompter = &self.prompter;
        let readings = checks.par_iter().map(|check| prompter.read(check.context, check.calls));
        let readings = readings.collect::<Result<Vec<_>>>()?;
        let turns = readings
            .chunks(1)
            .zip(checks)
            .map(|(turn, check)| (turn, vec![check.memory.into()], Key::new(0)));
        let written = self.write_memories(turns.collect(), &self.memory_distribution(0.0))?;
        let written = written.concat();

        let cases = readings
            .iter()
            .zip(&written)
            .map(|(reading, turn)| (&reading.calls, &*turn.memories[0]));
        let verdicts = self.judge(&cases.collect::<Vec<_>>())?;
        let decisions =
            written.into_iter().zip(verdicts).map(|(mut turn, (verdict, mut usage))| {
                turn.pieces.iter().flatten().for_each(|completion| usage += usage_of(completion));
                Decision { memory: turn.memories.remove(0), verdict, usage }
            });
        Ok(decisions.collect())
    }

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
            (Verdict::at_risk(risk, self.prompter.manifest.threshold), usage)
        });
        Ok(verdicts.collect())
    }

    fn reason(&self, prompts: Vec<Vec<u32>>) -> Result<Vec<(Verdict, Usage)>> {
        let groups: Vec<_> =
            prompts.into_iter().map(|prompt| vec![Request { prompt, key: Key::new(0) }]).collect();
        let answers = self.generate(&groups, &self.judge_distribution(0.0))?.into_iter().flatten();
        let verdicts = answers.map(|answer| {
            let verdict = match self.reasoned_verdict(&answer) {
                Some(deny) => Verdict::at_risk(deny.into(), self.prompter.manifest.threshold),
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
