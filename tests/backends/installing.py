"""Makes a folder in which Python finds a distribution, as it would after `pip install`."""

import textwrap


def install(site, modules, entry_points=None, name="vendor"):
    """Write `{module: source}` and `{group: {name: target}}`; return the environment to use."""
    for module, source in modules.items():
        path = site / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    info = site / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = []
    for group, points in (entry_points or {}).items():
        lines += [f"[{group}]", *(f"{key} = {target}" for key, target in points.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))
    return {"PYTHONPATH": str(site)}


# The simulated device under Ascend's names, with the scaler's signature in torch_npu 2.14.
TORCH_NPU = """
    import sys, types, torch
    from polyaccel_simnpu.extension import register

    register(kind="npu", collectives="hccl", visible_devices="ASCEND_RT_VISIBLE_DEVICES")

    class GradScaler(torch.npu.amp.GradScaler):
        steps = 0

        def __init__(self, init_scale=2.0**16, growth_factor=2.0, backoff_factor=0.5,
                     growth_interval=2000, dynamic=True, enabled=True):
            super().__init__(init_scale=init_scale, growth_factor=growth_factor,
                             backoff_factor=backoff_factor, growth_interval=growth_interval,
                             enabled=enabled)

        def unscale_(self, optimizer):
            GradScaler.steps += 1
            super().unscale_(optimizer)

    torch.npu.amp.GradScaler = GradScaler
    del type(torch.npu).Stream  # The simulated one serves FSDP alone, and cannot carry copies.
    sys.modules["torch_npu.npu.utils"] = utils = types.ModuleType("torch_npu.npu.utils")
    utils.is_support_inf_nan = lambda: False  # An older chip, which needs that scaler.

    def _autoload():
        pass
"""
