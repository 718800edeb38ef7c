//! Estimates the peak memory of one rank, from the config and the longest prompt.

use tch::{Device, Kind};
use turnwise_backend::{Compute, cpu, processor_has_bf16};
use turnwise_guard::Judge;
use turnwise_model::{Architecture, Footprint, chunk_rows};

use crate::Config;
use crate::shards::{BUCKET, owners};

/// libtorch's code and the tokenizer, or a CUDA context and NCCL's buffers.
const RUNTIME: [usize; 2] = [600_000_000, 2_000_000_000];
/// Copies of a chunk's logits that exist at once in a backward pass, counting their gradients.
const LOGIT_COPIES: usize = 5;

/// The most that the data holds.
#[derive(Clone, Copy, Default)]
pub struct Longest {
    /// Of a memory prompt, with no memory in it.
    pub prompt_tokens: usize,
    /// Of one trajectory's rollout, over all its chains.
    pub rollout_tokens: usize,
}

/// In bytes.
pub struct Estimate {
    pub weights: usize,
    pub gradients: usize,
    /// The master weights and moments of the rank that owns most.
    pub optimizer: usize,
    /// The largest of the rollout, the backward pass and the update, which take turns, and
    /// what reuse keeps.
    pub working: usize,
    pub runtime: usize,
}

impl Estimate {
    pub fn new(
        config: &Config,
        model: &Architecture,
        compute: Compute,
        Longest { prompt_tokens, rollout_tokens }: Longest,
        ranks: usize,
    ) -> Self {
        let footprint = model.footprint(config.lora(), compute);
        let (bytes, is_f32) = (compute.kind.elt_size_in_bytes(), compute.kind == Kind::Float);
        let on_cpu = compute.device == Device::Cpu;
        let trained: usize = footprint.trained.iter().sum();
        let mut shards = vec![0; ranks];
        for (owner, size) in owners(&footprint.trained, ranks).into_iter().zip(&footprint.trained) {
            shards[owner] += size;
        }
        // A matrix and its transpose, each in bf16, as models are published.
        let is_packed = cpu::is_supported(compute.device) && (is_f32 || !processor_has_bf16());
        let frozen_bytes = bytes + if is_packed { 4 } else { 0 };
        let trained_copies = 1 + usize::from(config.loss.kl > 0.0);
        let update = 3 * 4 * trained.min(BUCKET + footprint.trained.iter().max().unwrap_or(&0));
        let logits = LOGIT_COPIES
            * chunk_rows(config.train.micro_batch_tokens)
            * 4
            * model.vocab_size as usize;
        let step_tokens = config.train.trajectories_per_step.div_ceil(ranks) * rollout_tokens;
        let reused = model.reuse_bytes(compute).unwrap_or(0).saturating_mul(step_tokens);
        let reused = reused.min(config.train.reuse_bytes());
        Self {
            weights: frozen_bytes * footprint.frozen + bytes * trained_copies * trained,
            gradients: (bytes + 4) * trained,
            optimizer: (if is_f32 { 8 } else { 12 }) * shards.into_iter().max().unwrap_or(0),
            working: reused
                + update.max(logits + passes(config, &footprint, compute, prompt_tokens, ranks)),
            runtime: RUNTIME[usize::from(!on_cpu)],
        }
    }

    pub fn total(&self) -> usize {
        self.weights + self.gradients + self.optimizer + self.working + self.runtime
    }
}

fn passes(
    config: &Config,
    model: &Footprint,
    compute: Compute,
    prompt_tokens: usize,
    ranks: usize,
) -> usize {
    let (rollout, train) = (&config.rollout, &config.train);
    let answer = if rollout.judge == Judge::Reasoned { rollout.max_judge_tokens } else { 0 };
    let tail = rollout.max_memory_tokens + rollout.max_memory_tokens.max(answer);

    let group = prompt_tokens + rollout.group_size * tail;
    let together = (train.trajectories_per_step.div_ceil(ranks) * group).min(rollout.cache_tokens);
    // Filling the cache holds its prompts twice.
    let cache = 2 * together.max(group) * model.layers * model.cache_bytes;

    let path = prompt_tokens + tail.max(train.micro_batch_tokens);
    let backward = if train.recompute_activations {
        let kept = model.stream_bytes + model.cache_bytes + model.prefix_bytes;
        path * model.layers * kept + 2 * train.micro_batch_tokens * model.activation_bytes
    } else {
        // With libtorch's attention, each micro-batch keeps a copy of all keys and values before it.
        let batches = path.div_ceil(train.micro_batch_tokens);
        let copies = if cpu::is_supported(compute.device) { 0 } else { batches.div_ceil(2) };
        path * model.layers
            * (model.activation_bytes + model.prefix_bytes + copies * model.repeated_bytes)
    };
    cache.max(backward)
}
