//! AdamW on f32 master weights, with gradient clipping and a learning-rate schedule.

use std::f64::consts::PI;
use std::path::Path;

use anyhow::Result;
use tch::{Kind, Tensor};
use turnwise_model::{Model, Parameter};

use crate::config::{Schedule, Train};

const EPSILON: f64 = 1e-8;
/// Where a falling schedule ends, as a share of the peak. Steps added to a run stay there.
const FLOOR: f64 = 0.1;
const FIRST_MOMENTS: &str = "exp_avg";
const SECOND_MOMENTS: &str = "exp_avg_sq";

pub struct AdamW {
    settings: Train,
    first: Vec<Tensor>,
    second: Vec<Tensor>,
    pub(crate) updates: usize,
}

/// What became of one gradient.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// Before clipping.
    pub grad_norm: f64,
    /// False if the loss or the gradient was not finite. Nothing has changed then.
    pub applied: bool,
}

impl AdamW {
    pub fn new(settings: &Train, parameters: &[Parameter]) -> Self {
        let zeros = || parameters.iter().map(|parameter| parameter.value().zeros_like()).collect();
        Self { settings: settings.clone(), first: zeros(), second: zeros(), updates: 0 }
    }

    /// Takes the gradients that `loss` left on the parameters.
    pub fn step(&mut self, parameters: &mut [Parameter], loss: f64, learning_rate: f64) -> Update {
        let Train { beta1, beta2, weight_decay, max_grad_norm, .. } = self.settings;
        let gradients: Vec<Tensor> = parameters.iter_mut().map(Parameter::take_gradient).collect();
        let squares: Vec<Tensor> = gradients.iter().map(|g| g.square().sum(Kind::Double)).collect();
        let grad_norm = Tensor::stack(&squares, 0).sum(Kind::Double).double_value(&[]).sqrt();
        if !(grad_norm.is_finite() && loss.is_finite()) {
            return Update { grad_norm, applied: false };
        }
        let clip = (max_grad_norm / grad_norm).min(1.0);
        self.updates += 1;
        let [correction1, correction2] =
            [beta1, beta2].map(|beta| 1.0 - beta.powf(self.updates as f64));

        let moments = self.first.iter_mut().zip(&mut self.second);
        for ((parameter, mut gradient), (first, second)) in
            parameters.iter_mut().zip(gradients).zip(moments)
        {
            gradient *= clip;
            let _ = first.lerp_(&gradient, 1.0 - beta1);
            let _ = second.lerp_(&gradient.square_(), 1.0 - beta2);
            let change = &*first / ((&*second / correction2).sqrt_() + EPSILON)
                * (learning_rate / correction1);
            parameter.update(|weights| {
                // Norms and biases do not decay.
                if weights.dim() > 1 {
                    *weights *= 1.0 - learning_rate * weight_decay;
                }
                *weights -= change;
            });
        }
        Update { grad_norm, applied: true }
    }

    pub(crate) fn save(&self, model: &Model, folder: &Path) -> Result<()> {
        model.save_like_parameters(folder, FIRST_MOMENTS, &self.first)?;
        model.save_like_parameters(folder, SECOND_MOMENTS, &self.second)
    }

    pub(crate) fn restore(&mut self, model: &Model, folder: &Path, updates: usize) -> Result<()> {
        self.first = model.load_like_parameters(folder, FIRST_MOMENTS)?;
        self.second = model.load_like_parameters(folder, SECOND_MOMENTS)?;
        self.updates = updates;
        Ok(())
    }
}

impl Train {
    /// The share of the peak learning rate at `step` (from 1) of a stage of `steps`.
    pub fn learning_rate_share(&self, step: usize, steps: usize) -> f64 {
        if step <= self.ramp_steps {
            return step as f64 / self.ramp_steps as f64;
        }
        let falling_steps = steps.saturating_sub(self.ramp_steps).max(1);
        let progress = ((step - 1 - self.ramp_steps) as f64 / falling_steps as f64).min(1.0);
        let height = match self.schedule {
            Schedule::Constant => return 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        FLOOR + (1.0 - FLOOR) * height
    }
}
