//! The reward arithmetic of turn-wise GRPO, as pure functions.

mod advantage;
mod returns;

pub use advantage::{Scale, advantages, is_tie, mean_and_std};
pub use returns::{Outcome, discounted_return};

/// One value for each phase, so that the two can never be mixed up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerPhase<T> {
    pub memory: T,
    pub judge: T,
}

/// The expected reward of a verdict that earns +1 when it is right and −1 when it is wrong.
pub fn verdict_reward(probability_correct: f64) -> f64 {
    2.0 * probability_correct - 1.0
}

/// What a completion loses for its form, whatever it says.
#[derive(Clone, Copy, Debug)]
pub struct Penalties {
    pub format: f64,
    pub length: f64,
    /// The longest memory that costs nothing. Must be positive.
    pub length_budget: usize,
}

impl Penalties {
    pub fn judge(&self, malformed: bool) -> f64 {
        if malformed { self.format } else { 0.0 }
    }

    /// `length` is in the unit of `length_budget`.
    pub fn memory(&self, malformed: bool, length: usize) -> f64 {
        let excess = length.saturating_sub(self.length_budget) as f64 / self.length_budget as f64;
        self.judge(malformed) + self.length * excess
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn length_costs_only_past_the_budget() {
        let penalties = Penalties { format: 0.125, length: 0.5, length_budget: 40 };
        assert_eq!(penalties.memory(false, 40), 0.0);
        assert_eq!(penalties.memory(false, 60), 0.25);
        assert_eq!(penalties.memory(true, 60), 0.375);
        assert_eq!(penalties.judge(true), 0.125);
    }

    #[test]
    fn verdict_reward_runs_from_minus_one_to_one() {
        assert_eq!([0.0, 0.75, 1.0].map(verdict_reward), [-1.0, 0.5, 1.0]);
    }
}
