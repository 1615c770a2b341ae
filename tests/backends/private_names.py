"""Finds the private names that a backend uses. Run with a backend's name, it checks them."""

import ast
import importlib
import pkgutil
import re
import sys
from pathlib import Path
from types import SimpleNamespace

BACKENDS = Path(__file__).parents[2] / "backends"
# Not those that Python documents: a namedtuple's, sys._getframe and sys._current_frames.
PRIVATE_NAME = re.compile(r"_(?!(fields|make|replace|asdict|getframe|current_frames)$)[A-Za-z]\w*")
PRIVATE_MODULE = re.compile(r"\._[a-z]|^keras\.src|^tensorflow\.python")


def uses(path):
    """The private imports, as (module, name), and attribute names that occur in a source file."""
    imports, attributes = set(), set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.ImportFrom(module=module, names=names) if not module.startswith("polyaccel"):
                found = ((module, alias.name) for alias in names)
                imports |= {pair for pair in found if PRIVATE_MODULE.search(".".join(pair))}
            case ast.Attribute(
                value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name("super"))
            ):
                pass
            case ast.Attribute(attr=name) if PRIVATE_NAME.fullmatch(name):
                attributes.add(name)
            case ast.Call(func=ast.Name("getattr" | "setattr"), args=[_, ast.Constant(name), *_]):
                attributes |= set(filter(PRIVATE_NAME.fullmatch, [name]))
            case ast.Constant(str(name)) if path.stem == "private" and PRIVATE_NAME.fullmatch(name):
                attributes.add(name)
    return imports, attributes


def torch_holders():
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = torch.nn.Linear(1, 1)
    compiled = torch.compile(layer, backend="eager")
    assert importlib.import_module("polyaccel_torch.private").is_compiled(compiled)
    modules = [torch, torch._C, torch._utils, torch.Tensor, torch.autograd.Variable]
    optimizer = torch.optim.SGD(layer.parameters())
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.step()
    modules += [sys.modules["torch.optim.optimizer"], optimizer, optimizer.step]
    modules.append(torch._C._autograd)
    modules.append(pkgutil.resolve_name("torch.distributed.tensor.DTensor"))
    # transformers declares the first, and is too slow to import here.
    modules += [
        SimpleNamespace(_no_split_modules=None, _init_weights=None, _is_hf_initialized=None),
        torch.nn.parallel.DistributedDataParallel,
    ]
    modules += [torch.ops.aten.add.Tensor]
    sink = pkgutil.resolve_name("torch.nn.parallel.distributed._DDPSink")
    modules.append(SimpleNamespace(**{f"{sink.__name__}Backward": None}))
    modules.append(torch.nn.functional.nll_loss(layer.weight, torch.tensor([0])).grad_fn)
    modules.append(pkgutil.resolve_name("torch.utils.data._utils.worker"))
    return [*modules, layer, layer.state_dict(), compiled, checkpoint_wrapper(layer)]


def keras_holders():
    import keras

    variable, optimizer = keras.Variable(1.0), keras.optimizers.Adam()
    optimizer.build([variable])
    model = keras.Sequential()
    model.compile(loss="mse", metrics=["mae"])
    compiled = [model._compile_loss, model._compile_loss.Loss, model._compile_metrics]
    layers = [model, keras.layers.BatchNormalization()]
    return [variable, optimizer, *layers, *compiled, keras.metrics.MeanAbsoluteError()]


def tensorflow_holders():
    import tensorflow as tf
    from tensorflow.python.eager import context

    tf.random.set_seed(0)  # The context has no generator before.
    return [tf.Module, tf.constant(1), tf.Variable(1), context.context(), tf.data.Dataset.range(1)]


def jax_holders():
    return [importlib.import_module("jax._src.xla_bridge")]


def mindspore_holders():
    import mindspore as ms
    from mindspore.experimental import optim

    optimizer = optim.SGD([ms.Parameter(ms.Tensor([1.0]))], lr=0.1)
    stages = [optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2)]
    chain = optim.lr_scheduler.SequentialLR(optimizer, stages, [1])
    return [importlib.import_module("mindspore.common.seed"), chain, ms.Tensor([1.0])]


def missing(backend):
    """The names in a backend's private.py that none of the framework's own objects has."""
    importlib.import_module(f"polyaccel_{backend}.private")
    imports, attributes = uses(BACKENDS / f"polyaccel_{backend}" / "private.py")
    for module, name in imports:
        pkgutil.resolve_name(f"{module}.{name}")
    holders = globals()[f"{backend}_holders"]()
    return sorted(name for name in attributes if not any(hasattr(one, name) for one in holders))


if __name__ == "__main__":
    sys.exit(", ".join(missing(sys.argv[1])) or None)
