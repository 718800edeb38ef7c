//! Devices, number formats and the process-wide settings of libtorch. All `unsafe` lives here.

mod allocator;
mod compute;

pub use allocator::keep_freed_memory;
pub use compute::{Compute, Precision};
