//! Multiplies a few f32 rows by a frozen matrix, on a CPU.
//!
//! BLAS repacks the matrix on every call, which in decoding takes twice as long as the product.
//! Here it is packed once, into panels of 16 columns that are read front to back.

use std::cell::OnceCell;

use tch::{Device, Kind, Tensor};

/// With more rows, packing is a small part of the work, and BLAS may have wider vectors.
const MAX_ROWS: i64 = 128;
const WIDTH: usize = 16;

/// A second copy of a matrix, made when it is first of use.
pub struct Panels {
    weight_io: Tensor,
    packed: OnceCell<Tensor>,
}

impl Panels {
    /// `None` where the kernel does not apply. The matrix is [inputs, outputs], and must never change.
    pub fn new(weight_io: &Tensor) -> Option<Self> {
        let fits = is_plain_f32(weight_io) && (weight_io.size()[1] as usize).is_multiple_of(WIDTH);
        (fits && kernel::is_supported())
            .then(|| Self { weight_io: weight_io.shallow_clone(), packed: OnceCell::new() })
    }

    /// `input_ni` × the matrix. `None` if BLAS should do it: for many rows, or for a gradient.
    pub fn multiply(&self, input_ni: &Tensor) -> Option<Tensor> {
        let (inputs, outputs) = self.weight_io.size2().ok()?;
        let (rows, columns) = input_ni.size2().ok()?;
        if !(is_plain_f32(input_ni) && (1..=MAX_ROWS).contains(&rows) && columns == inputs) {
            return None;
        }
        let packed = self.packed.get_or_init(|| {
            self.weight_io.unflatten(1, [-1, WIDTH as i64]).transpose(0, 1).contiguous()
        });
        let input = input_ni.contiguous();
        let output = Tensor::empty([rows, outputs], (Kind::Float, Device::Cpu));
        let product = Product {
            input: input.data_ptr().cast(),
            panels: packed.data_ptr().cast(),
            output: output.data_ptr().cast(),
            rows: rows as usize,
            inputs: inputs as usize,
            outputs: outputs as usize,
        };
        // SAFETY: `new` checked the processor. All three tensors are contiguous f32 on the CPU, have
        // these sizes, and outlive the call.
        unsafe { kernel::run(&product) };
        Some(output)
    }
}

fn is_plain_f32(tensor: &Tensor) -> bool {
    tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && !tensor.requires_grad()
}

struct Product {
    input: *const f32,
    panels: *const f32,
    output: *mut f32,
    rows: usize,
    inputs: usize,
    outputs: usize,
}

// SAFETY: threads only read the inputs, and each writes its own columns of the output.
unsafe impl Sync for Product {}

#[cfg(not(target_arch = "x86_64"))]
mod kernel {
    pub fn is_supported() -> bool {
        false
    }

    pub unsafe fn run(_: &super::Product) {}
}

#[cfg(target_arch = "x86_64")]
mod kernel {
    use std::arch::x86_64::*;

    use super::{Product, WIDTH};

    /// Their sums take 12 of the 16 vector registers.
    const TILE_ROWS: usize = 6;
    const PANELS_PER_TASK: usize = 6;

    pub fn is_supported() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    pub unsafe fn run(product: &Product) {
        let panels = product.outputs / WIDTH;
        let tiles = product.rows.div_ceil(TILE_ROWS);
        crate::threads::for_each(panels.div_ceil(PANELS_PER_TASK), |task| {
            for panel in (task * PANELS_PER_TASK..panels).take(PANELS_PER_TASK) {
                for index in 0..tiles {
                    let [row, end] = [index, index + 1].map(|index| index * product.rows / tiles);
                    let run = [tile::<1>, tile::<2>, tile::<3>, tile::<4>, tile::<5>, tile::<6>];
                    // SAFETY: the panel and the rows are in range; the caller vouches for the rest.
                    unsafe { run[end - row - 1](product, panel, row, index, tiles) };
                }
            }
        });
    }

    /// `ROWS` rows × one panel. Meanwhile, each of the `tiles` fetches its share of the next panel.
    #[target_feature(enable = "avx2,fma")]
    unsafe fn tile<const ROWS: usize>(
        product: &Product,
        panel: usize,
        row: usize,
        index: usize,
        tiles: usize,
    ) {
        let &Product { inputs, outputs, .. } = product;
        let stride = WIDTH.div_ceil(tiles);
        // SAFETY: reads and writes stay within the panel and the rows. A prefetch cannot fault.
        unsafe {
            let input = product.input.add(row * inputs);
            let weights = product.panels.add(panel * inputs * WIDTH);
            let ahead = weights.wrapping_add(inputs * (WIDTH + index * stride));
            let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
            for k in 0..inputs {
                _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(k * stride).cast());
                let left = _mm256_loadu_ps(weights.add(k * WIDTH));
                let right = _mm256_loadu_ps(weights.add(k * WIDTH + 8));
                for (offset, sum) in sums.iter_mut().enumerate() {
                    let value = _mm256_set1_ps(*input.add(offset * inputs + k));
                    *sum = [
                        _mm256_fmadd_ps(value, left, sum[0]),
                        _mm256_fmadd_ps(value, right, sum[1]),
                    ];
                }
            }
            for (offset, [left, right]) in sums.into_iter().enumerate() {
                let output = product.output.add((row + offset) * outputs + panel * WIDTH);
                _mm256_storeu_ps(output, left);
                _mm256_storeu_ps(output.add(8), right);
            }
        }
    }
}
