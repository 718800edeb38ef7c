//! Where a thread's time goes. A part's time leaves out the parts within it.

use std::cell::RefCell;
use std::time::Instant;

use tch::{Cuda, Device};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Prefill,
    Decode,
    Judge,
    Backward,
    Optimizer,
    Data,
    Collectives,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Spent {
    pub seconds: f64,
    /// That went through the model. A shared prefix counts once.
    pub tokens: usize,
    /// Those of them whose forward pass was the rollout's.
    pub reused_tokens: usize,
}

#[derive(Default)]
struct Profile {
    parts: [Spent; Part::ALL.len()],
    current: Option<(Part, Instant)>,
}

thread_local! {
    static PROFILE: RefCell<Profile> = RefCell::default();
}

impl Part {
    const ALL: [Self; 7] = [
        Self::Prefill,
        Self::Decode,
        Self::Judge,
        Self::Backward,
        Self::Optimizer,
        Self::Data,
        Self::Collectives,
    ];

    /// It waits for a GPU before and after, so that queued work counts where it belongs.
    pub fn time<T>(self, device: Device, work: impl FnOnce() -> T) -> T {
        let outer = switch(device, Some(self));
        let result = work();
        switch(device, outer);
        result
    }
}

/// Adds to the current part.
pub fn count(tokens: usize, are_reused: bool) {
    PROFILE.with_borrow_mut(|profile| {
        let Some((part, _)) = profile.current else { return };
        let spent = &mut profile.parts[part as usize];
        spent.tokens += tokens;
        spent.reused_tokens += if are_reused { tokens } else { 0 };
    })
}

/// All since the last call.
pub fn take() -> impl Iterator<Item = (Part, Spent)> {
    Part::ALL.into_iter().zip(PROFILE.take().parts)
}

fn switch(device: Device, next: Option<Part>) -> Option<Part> {
    if let Device::Cuda(gpu) = device {
        Cuda::synchronize(gpu as i64);
    }
    let next = next.map(|part| (part, Instant::now()));
    PROFILE.with_borrow_mut(|profile| {
        let (part, started) = std::mem::replace(&mut profile.current, next)?;
        profile.parts[part as usize].seconds += started.elapsed().as_secs_f64();
        Some(part)
    })
}
