//! Devices, number formats, kernels and libtorch's process-wide settings. All `unsafe` lives here.

#[allow(unsafe_code)]
mod allocator;
mod compute;
#[allow(unsafe_code)]
mod panels;
#[allow(unsafe_code)]
mod threads;

pub use allocator::keep_freed_memory;
pub use compute::{Compute, Precision};
pub use panels::Panels;
