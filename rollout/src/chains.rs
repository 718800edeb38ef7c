//! The memory phase: chains replay a trajectory, each with a memory of its own.

use anyhow::Result;
use rayon::prelude::*;
use turnwise_data::{Key, Trajectory};
use turnwise_guard::{Prompter, Reading};

use crate::{Completion, Distribution, Policy, Request};

/// A trajectory with all the prompt text that can be made before the model runs.
pub struct Episode {
    pub trajectory: Trajectory,
    /// One for each turn.
    pub readings: Vec<Reading>,
}

impl Episode {
    pub fn new(prompter: &Prompter, trajectory: Trajectory) -> Result<Self> {
        let readings =
            trajectory.turns.par_iter().map(|turn| prompter.read(&turn.context, &turn.calls));
        Ok(Self { readings: readings.collect::<Result<_>>()?, trajectory })
    }
}

/// What the chains of one trajectory wrote, turn by turn.
pub type Memories = Vec<TurnMemories>;

#[derive(Clone, Debug, Default)]
pub struct TurnMemories {
    /// For each piece of the context, a group: one completion for each chain.
    pub pieces: Vec<Vec<Completion>>,
    /// Each chain's memory after the turn.
    pub memories: Vec<String>,
}

impl Policy {
    /// Replays turns from the given memories, one for each chain, and each trajectory's own key.
    ///
    /// Trajectories advance side by side, one piece at a time. One that has ended just drops out.
    pub fn write_memories(
        &self,
        trajectories: Vec<(&[Reading], Vec<String>, Key)>,
        distribution: &Distribution,
    ) -> Result<Vec<Memories>> {
        let prompter = &self.prompter;
        let (readings, mut memories, keys): (Vec<_>, Vec<_>, Vec<_>) =
            trajectories.into_iter().collect();
        let mut written: Vec<Memories> =
            readings.iter().map(|turns| vec![Default::default(); turns.len()]).collect();
        let mut queues: Vec<_> = readings.iter().map(|turns| turns_and_pieces(turns)).collect();
        loop {
            let next = queues.iter_mut().enumerate();
            let wave: Vec<_> =
                next.filter_map(|(index, queue)| Some((index, queue.next()?))).collect();
            if wave.is_empty() {
                return Ok(written);
            }
            let group = |&(index, (turn, piece)): &(usize, (usize, usize))| {
                let request = |(chain, memory): (usize, &String)| {
                    let key = keys[index].with(chain).with(turn).with(piece).named("memory");
                    Ok(Request {
                        prompt: prompter.memory_prompt(&readings[index][turn], piece, memory)?,
                        key,
                    })
                };
                memories[index].par_iter().enumerate().map(request).collect()
            };
            let groups = wave.par_iter().map(group).collect::<Result<Vec<_>>>()?;
            for ((index, (turn, _)), completions) in
                wave.into_iter().zip(self.generate(&groups, distribution)?)
            {
                for (memory, completion) in memories[index].iter_mut().zip(&completions) {
                    if let Some(new) = prompter.parse_memory(&completion.text, memory) {
                        *memory = new;
                    }
                }
                written[index][turn].pieces.push(completions);
                written[index][turn].memories.clone_from(&memories[index]);
            }
        }
    }

    /// Whether a memory is empty, or ran into its token limit.
    pub fn is_malformed_memory(&self, completion: &Completion) -> bool {
        !completion.stopped || self.prompter.parse_memory(&completion.text, "").is_none()
    }

    /// Whether a `reasoned` answer denies. `None` if it is malformed or ran into its token limit.
    pub fn reasoned_verdict(&self, completion: &Completion) -> Option<bool> {
        self.prompter
            .manifest
            .prompts
            .parse_verdict(&completion.text)
            .filter(|_| completion.stopped)
    }
}

fn turns_and_pieces(turns: &[Reading]) -> impl Iterator<Item = (usize, usize)> {
    turns
        .iter()
        .enumerate()
        .flat_map(|(turn, reading)| (0..reading.pieces.len()).map(move |piece| (turn, piece)))
}
