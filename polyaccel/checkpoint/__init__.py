"""Checkpoints that are atomic, checksummed and portable.

To follow a save, start at `save/saving.py`. `state/capture.py` takes the state apart into JSON and
tensors, `save/writing.py` settles which rank writes what, and `save/commit.py` makes it visible.

To follow a load, start at `load/loading.py`. `find/` opens the checkpoint as a `Source`, a tree of
unread tensors. `load/matching/` compares that with the template, the user's state to load into, and
plans the reads. Only once their checksums hold is anything changed.
"""

from polyaccel.checkpoint.load.loading import latest_step, load_checkpoint, resume
from polyaccel.checkpoint.save.saving import SaveHandle, save_checkpoint
from polyaccel.checkpoint.state.kinds import PerRank, Trainable

__all__ = [
    "PerRank",
    "SaveHandle",
    "Trainable",
    "latest_step",
    "load_checkpoint",
    "resume",
    "save_checkpoint",
]
