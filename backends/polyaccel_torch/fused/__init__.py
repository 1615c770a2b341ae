"""Clipping in few kernels. A clip gives None for what it cannot get right."""

from polyaccel_torch.fused.device import clip_on_device
from polyaccel_torch.fused.host import clip_on_host
from polyaccel_torch.fused.triton_clip import clip_with_triton

__all__ = ["clip_on_device", "clip_on_host", "clip_with_triton"]
