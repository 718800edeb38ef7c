//! Devices, number formats, kernels and collectives. All C++ and all `unsafe` live here.

#[allow(unsafe_code)]
mod allocator;
mod compute;
mod launch;
#[allow(unsafe_code)]
mod panels;
#[allow(unsafe_code)]
mod process_group;
mod ranks;
#[allow(unsafe_code)]
mod threads;
mod version;

pub use allocator::keep_freed_memory;
pub use compute::{Compute, Precision};
pub use launch::Launch;
pub use panels::Panels;
pub use ranks::Ranks;
pub use version::{TORCH_VERSION, check_torch_version};
