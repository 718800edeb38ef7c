//! The distribution over next tokens. The sampler and the loss share it, so they cannot disagree.

use tch::{Kind, Tensor};
use turnwise_model::Decoder;

/// Makes a probability exactly 0, while 0 × its logarithm stays a number.
const NEVER: f64 = -1e9;

#[derive(Clone, Debug)]
pub struct Distribution {
    /// 0 is greedy.
    pub temperature: f64,
    /// No stop token is drawn before this many others.
    pub min_tokens: usize,
    /// The stop token counts.
    pub max_tokens: usize,
    pub banned: Vec<u32>,
    pub stops: Vec<u32>,
}

impl Distribution {
    /// The model's own, with no mask.
    pub fn plain() -> Self {
        Self {
            temperature: 1.0,
            min_tokens: 0,
            max_tokens: usize::MAX,
            banned: Vec::new(),
            stops: Vec::new(),
        }
    }

    /// `written` has, for each row, how many tokens its completion already holds.
    pub fn log_probs(&self, decoder: &Decoder, hidden_nd: &Tensor, written: &[usize]) -> Tensor {
        let compute = decoder.compute;
        let divisor = if self.temperature > 0.0 { self.temperature } else { 1.0 };
        let mut logits_nv = decoder.logits(hidden_nd);
        if divisor != 1.0 {
            logits_nv /= divisor;
        }
        let always = written.iter().map(|_| NEVER).collect::<Vec<_>>();
        let too_early =
            written.iter().map(|&count| if count < self.min_tokens { NEVER } else { 0.0 });
        for (ids, penalties) in [(&self.banned, always), (&self.stops, too_early.collect())] {
            let penalties =
                compute.floats(penalties).unsqueeze(1).expand([-1, ids.len() as i64], false);
            let _ = logits_nv.index_add_(
                1,
                &compute.indices(ids.iter().map(|&id| id as usize)),
                &penalties,
            );
        }
        logits_nv.log_softmax(1, Kind::Float)
    }

    pub fn entropy(log_probs_nv: &Tensor) -> Tensor {
        -(log_probs_nv.exp() * log_probs_nv).sum_dim_intlist(1, false, Kind::Float)
    }
}
