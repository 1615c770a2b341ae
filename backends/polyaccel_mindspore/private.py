"""Every private name of MindSpore's that this backend uses. A test checks that each exists."""

import importlib
from operator import attrgetter
from typing import Any

from mindspore._c_expression import MSContext
from mindspore.graph.api import _pynative_executor

# The attribute mindspore.common.seed is a function that hides the module.
_seeds: Any = importlib.import_module("mindspore.common.seed")

context = MSContext.get_instance
executor = _pynative_executor
is_in_graph = attrgetter("_requires_grad")
OP_SEEDS = _seeds._KERNEL_SEED  # ops.rand and its kin take their next seed from this table.
INNER_SCHEDULERS = "_schedulers"


def set_global_seed(seed: int | None) -> None:
    _seeds._GLOBAL_SEED = seed  # set_seed would reseed NumPy as well.
