"""Pins the public API. `python -m tests.test_public_api` records it anew."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing

import polyaccel
from polyaccel import cli, plugin
from tests.processes import ROOT

RECORD = ROOT / "tests" / "public_api.txt"
MODULES = ("polyaccel", "polyaccel.errors", "polyaccel.compat.vega", "polyaccel.testing")
ROWS = {"torch": "Torch", "jax": "Jax", "tensorflow": "TensorFlow", "numpy": "Numpy"}
SPECIAL_METHODS = {"__bool__", "__call__", "__enter__", "__getitem__", "__iter__", "__len__"}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"\(self(, )?", "(", re.sub(r" at 0x\w+", "", text))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
        return
    if issubclass(value, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        return
    if dataclasses.is_dataclass(value):
        yield f"{name}({', '.join(field.name for field in dataclasses.fields(value))})"
    elif "__init__" in vars(value) or issubclass(value, tuple):
        yield name + signature(value)
    else:
        yield name
    for key, member in sorted(vars(value).items()):
        if key.startswith("_"):
            continue
        if inspect.isfunction(member):
            must = " [abstract]" if getattr(member, "__isabstractmethod__", False) else ""
            yield f"{name}.{key}{signature(member)}{must}"
        elif isinstance(member, property):
            yield f"{name}.{key}"
    yield from attributes(name, value)


def shown(value):
    """A default as text that is the same in every process."""
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(repr, value))) + "}"
    return re.sub(r" at 0x\w+", "", repr(value))


def field_defaults(name, cls):
    for field in dataclasses.fields(cls):
        if field.name == "api_version":  # Its default is the current version, which may grow.
            continue
        if field.default is not dataclasses.MISSING:
            yield f"{name}.{field.name} = {shown(field.default)}"
        elif field.default_factory is not dataclasses.MISSING:
            yield f"{name}.{field.name} = {shown(field.default_factory())}"


def attributes(name, cls):
    """Defaults, class attributes, special methods, and what methods assign to `self`."""
    if dataclasses.is_dataclass(cls):
        yield from field_defaults(name, cls)
    fields = {*getattr(cls, "__dataclass_fields__", ()), *getattr(cls, "_fields", ())}
    definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    found = set()
    for node in definition.body:
        match node:
            case ast.AnnAssign(target=ast.Name(id=key)) | ast.Assign(targets=[ast.Name(id=key)]):
                if key not in fields and not key.startswith("_"):
                    found.add(f"{key} = {shown(vars(cls)[key])}" if key in vars(cls) else key)
            case ast.FunctionDef(name=key) if key in SPECIAL_METHODS or not (
                key.startswith("_") or isinstance(vars(cls)[key], property | type(shown))
            ):
                found.add(key)
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=key, ctx=ast.Store()):
                if not key.startswith("_") and key not in vars(cls):
                    found.add(key)
    yield from (f"{name}.{line}" for line in sorted(found))


def returned_classes():
    """The classes that users get from a call, and never import."""

    def own_classes(hint):
        if inspect.isclass(hint) and hint.__module__.startswith("polyaccel."):
            yield hint
        for inner in typing.get_args(hint):
            yield from own_classes(inner)

    found = set()
    for value in (getattr(polyaccel, name) for name in polyaccel.__all__):
        members = vars(value).items() if inspect.isclass(value) else [("", value)]
        for key, member in members:
            if inspect.isfunction(member) and not key.startswith("_"):
                found.update(own_classes(typing.get_type_hints(member).get("return")))
    exported = {*polyaccel.__all__, *plugin.__all__}
    return sorted((c for c in found if c.__name__ not in exported), key=lambda c: c.__name__)


def names_in(module):
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return sorted(name for name in own if not name.startswith("_"))


def options(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, inner in action.choices.items():
                yield from options(f"{command} {name}", inner)
        elif action.dest != "help":
            option = f"{command} {'/'.join(action.option_strings) or action.dest}"
            yield option
            if action.default not in (None, False):
                yield f"{option} = {shown(action.default)}"


def public_api():
    parts = [f"polyaccel.plugin.{part.name}" for part in pkgutil.iter_modules(plugin.__path__)]
    seen = set()
    for module in map(importlib.import_module, [*MODULES, "polyaccel.plugin", *parts]):
        for name in names_in(module):
            value = getattr(module, name)
            if not (module.__name__ in parts and id(value) in seen):
                yield from describe(f"{module.__name__}.{name}", value)
            seen.add(id(value))
    for backend, title in ROWS.items():
        row = getattr(importlib.import_module(f"polyaccel_{backend}"), f"{title}Device")
        yield next(describe(f"polyaccel_{backend}.{title}Device", row))
        yield from field_defaults(f"polyaccel_{backend}.{title}Device", row)
    yield from describe(
        "polyaccel_keras.Checkpoint", importlib.import_module("polyaccel_keras").Checkpoint
    )
    for cls in returned_classes():
        yield from describe(f"returned {cls.__name__}", cls)
    yield f"capabilities: {', '.join(sorted(plugin.CAPABILITIES))}"
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"polyaccel.cli.{command}").configure(parser)
        yield from options(f"$ polyaccel {command}", parser)


def test_the_public_api_is_the_recorded_one():
    assert list(public_api()) == RECORD.read_text("utf-8").splitlines()


def test_every_public_name_has_a_docstring_and_a_line_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text("utf-8")
    for name in polyaccel.__all__:
        assert getattr(polyaccel, name).__doc__, name
        assert f"`{name}`" in manual


def test_type_checkers_see_the_same_names():
    source = inspect.getsource(polyaccel)
    assert sorted(re.findall(r"import (\w+) as \1\b", source)) == polyaccel.__all__


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_api()) + "\n", "utf-8")
