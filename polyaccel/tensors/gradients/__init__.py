"""Norms, clipping, finite checks and differentiation, with one answer on every framework."""

from polyaccel.tensors.gradients.autodiff import value_and_grad
from polyaccel.tensors.gradients.clipping import Clipped, clip_grad, grad_norm
from polyaccel.tensors.gradients.finite import all_finite, find_nonfinite

__all__ = ["Clipped", "all_finite", "clip_grad", "find_nonfinite", "grad_norm", "value_and_grad"]
