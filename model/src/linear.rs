//! A linear layer, with its LoRA adapter.

use tch::{Kind, Tensor};
use turnwise_backend::cpu::{Frozen, Lora};
use turnwise_backend::{attach, processor_has_bf16};

use crate::tape::{Memo, Stage};

pub(crate) struct Linear {
    /// As [inputs, outputs].
    pub weight: Tensor,
    pub packed: Option<Frozen>,
    pub bias: Option<Tensor>,
    pub lora: Option<Lora>,
}

impl Linear {
    pub fn forward(&self, input: &Tensor, at: (usize, Stage), memo: &Memo) -> Tensor {
        let product = self.product(input, memo.known(at).as_ref());
        memo.note(at, &product);
        self.bias.iter().fold(product, |product, bias| product + bias)
    }

    /// A result that is `known` only gets its gradient function.
    fn product(&self, input: &Tensor, known: Option<&Tensor>) -> Tensor {
        let lora = self.lora.as_ref();
        let packed = self.packed.as_ref().and_then(|frozen| frozen.multiply(input, lora, known));
        packed.or_else(|| Some(self.recall(input, known?))).unwrap_or_else(|| {
            let mut product = multiply(input, &self.weight);
            match lora {
                Some(Lora { a, b, scale, .. }) => product.addmm_(&(input.mm(a) * *scale), b),
                None => product,
            }
        })
    }

    fn recall(&self, input: &Tensor, known: &Tensor) -> Tensor {
        let mut inputs = vec![input, &self.weight];
        inputs.extend(self.lora.iter().flat_map(|lora| [&lora.a, &lora.b]));
        let (input, weight) = (input.detach(), self.weight.detach());
        let lora = self.lora.as_ref().map(|lora| (lora.a.detach(), lora.b.detach(), lora.scale));
        let is_trained = self.weight.requires_grad();
        attach(known, &inputs, move |gradient| {
            let mut at_input = multiply(gradient, &weight.tr());
            let at_weight = is_trained.then(|| multiply(&input.tr(), gradient));
            let Some((a, b, scale)) = &lora else { return vec![Some(at_input), at_weight] };
            let (low, at_low) = (input.mm(a) * *scale, gradient.mm(&b.tr()) * *scale);
            let at_input = at_input.addmm_(&at_low, &a.tr());
            vec![
                Some(at_input),
                at_weight,
                Some(input.tr().mm(&at_low)),
                Some(low.tr().mm(gradient)),
            ]
        })
    }
}

/// On a CPU without bf16, libtorch's emulation is ten times slower than going through f32.
pub(crate) fn multiply(left: &Tensor, right: &Tensor) -> Tensor {
    if left.device().is_cuda() || processor_has_bf16() {
        return left.mm(right);
    }
    left.to_kind(Kind::Float).mm(&right.to_kind(Kind::Float)).to_kind(left.kind())
}
