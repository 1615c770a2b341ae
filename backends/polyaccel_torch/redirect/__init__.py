"""torch's `redirect` part: the patches that make "cuda" mean another row's device.

Two rules hold throughout. Whoever names "cuda" as a place gets the row's device. Whoever asks
whether CUDA is here is answered by who they are: the program hears yes, and a library hears no.

Attributes are patched, since a `TorchFunctionMode` misses other threads, `backward`, `torch.load`
and all of `torch.cuda`, and slows every op. A class stays the same class.
"""

from __future__ import annotations

import atexit
import re
import sys
from collections.abc import Mapping

import torch

from polyaccel_torch.redirect import (
    amp,
    compiling,
    data_parallel,
    distributed,
    identity,
    legacy_types,
    libraries,
    loading,
    namespace,
    patching,
    placement,
    sharing,
)
from polyaccel_torch.redirect.target import TARGET, Redirection


class TorchRedirect:
    def is_native(self, kind: str | None) -> bool:
        if kind is None:  # Unlike is_available(), this leaves CUDA_VISIBLE_DEVICES unread.
            return torch.cuda.device_count() > 0
        return kind in ("cuda", "gpu", "rocm")

    def install(self, redirection: Redirection) -> Mapping[int, object]:
        TARGET.redirection = redirection
        for area in (
            *(identity, placement, legacy_types, namespace, amp, loading),
            *(distributed, data_parallel, sharing, compiling, libraries),
        ):
            area.install()
        atexit.register(_note_host_ops)
        return patching.replacements


def _note_host_ops() -> None:
    if host_ops := sys.modules.get("polyaccel_torch.host_ops"):
        for name in host_ops.calls:
            TARGET.redirection.note("run on the host", name)
    # torch's own error lists its backends, and no way out.
    error = str(getattr(sys, "last_value", ""))
    if missing := re.match(
        rf"Could not run '(?:aten::)?([\w:]+).* the '{TARGET.kind}' backend", error
    ):
        way_out = f"{missing[1]}. Run it on the host with POLYACCEL_HOST_OPS={missing[1]}"
        TARGET.redirection.note("the device has no kernel", way_out)


REDIRECT = TorchRedirect()
