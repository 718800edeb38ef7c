//! Our own kernels against libtorch's.

use tch::{Device, Kind, Tensor};
use turnwise_backend::Panels;

use crate::support::*;

fn waves(rows: i64, columns: i64) -> Tensor {
    Tensor::arange(rows * columns, (Kind::Float, Device::Cpu)).square().sin().view([rows, columns])
}

#[test]
fn packed_products_match_libtorchs_at_every_row_count() {
    for weight in [waves(1, 16), waves(37, 208), waves(96, 24).tr()] {
        let Some(panels) = Panels::new(&weight) else { return skip("no AVX2") };
        for rows in 1..=128 {
            let input = waves(weight.size()[0], rows).tr();
            assert!(
                largest_difference(&panels.multiply(&input).unwrap(), &input.mm(&weight)) < 1e-4
            );
        }
        assert!(panels.multiply(&waves(2, weight.size()[0] + 1)).is_none());
        assert!(panels.multiply(&waves(2, weight.size()[0]).set_requires_grad(true)).is_none());
    }
}

#[test]
fn weights_that_are_trained_or_do_not_fit_are_not_packed() {
    for weight in
        [waves(4, 16).set_requires_grad(true), waves(4, 17), waves(4, 16).to_kind(Kind::BFloat16)]
    {
        assert!(Panels::new(&weight).is_none());
    }
}
