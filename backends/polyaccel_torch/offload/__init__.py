"""Runs a model whose parameters live on the host, and are on the device only around their use.

`schedule.py` decides when a weight comes and goes, `weights.py` brings it into the model and into
the backward pass, and `link.py` carries the bytes.

FSDP2's offloading serves a sharded model. It does not serve here: on one rank it fetches nothing
ahead, keeps nothing for inference, and needs a process group.
"""
