"""What the names of a file mean: its scopes, and its imports under any alias."""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict

from polyaccel.migrate.source import Source

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler, ast.MatchAs)
_BINDERS = {*_NAMED, ast.alias, ast.arg, ast.Global, ast.Nonlocal}
# A vendor's package has the module that it registers with torch: torch_npu.npu is torch.npu.
_VENDOR_MODULE = re.compile(r"^torch_(\w+)\.\1\b")


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def last_name(node: ast.AST | None) -> str:
    """The word that a value goes by: `device` for `self.device` and for `config["device"]`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
            return name
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


class Names:
    """Looks a name up in the scope where it is used."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.loads: dict[str, list[ast.Name]] = defaultdict(list)
        self.aliases: list[ast.alias] = []
        self._bound: dict[str, list[ast.AST]] = defaultdict(list)
        self._declared: dict[tuple[ast.AST, str], ast.AST] = {}
        self._by_scope: dict[str, dict[ast.AST, list[ast.AST]]] = {}
        self._uses: dict[str, dict[ast.AST, list[ast.Name]]] = {}
        self._resolved: dict[ast.AST, str] = {}
        for node in source.parents:
            if type(node) is ast.Name:
                if type(node.ctx) is ast.Load:
                    self.loads[node.id].append(node)
                else:
                    self._bound[node.id].append(node)
            elif type(node) not in _BINDERS:
                continue
            elif isinstance(node, ast.alias):
                self.aliases.append(node)
                self._bound[bound_name(node)].append(node)
            elif isinstance(node, ast.arg):
                self._bound[node.arg].append(node)
            elif isinstance(node, _NAMED) and node.name:
                self._bound[node.name].append(node)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                scope = self.scope(node)
                home = source.tree if isinstance(node, ast.Global) else self.scope(scope)
                self._declared |= {(scope, name): home for name in node.names}

    def scope(self, node: ast.AST) -> ast.AST:
        """The function, class, comprehension or module in which the node is evaluated."""
        child = node
        for parent in self._source.ancestors(node):
            if type(parent) in _COMPREHENSIONS:
                return parent
            if type(parent) in _DEFINITIONS and (
                isinstance(child, ast.stmt)
                or child is getattr(parent, "body", None)
                or isinstance(node, ast.arg)
            ):
                return parent
            child = parent
        return self._source.tree

    def bindings(self, name: str, at: ast.AST) -> list[ast.AST]:
        """Every node that gives a value to what `name` means at the node `at`."""
        if name not in self._by_scope:
            self._by_scope[name] = {}
            for node in self._bound.get(name, ()):
                scope = self.scope(node)
                home = self._declared.get((scope, name), scope)
                self._by_scope[name].setdefault(home, []).append(node)
        scopes = self._by_scope[name]
        scope = self._source.tree if scopes.keys() <= {self._source.tree} else self.scope(at)
        while scope not in scopes and scope is not self._source.tree:
            scope = self.scope(scope)
            while isinstance(scope, ast.ClassDef):  # Its methods do not see its names.
                scope = self.scope(scope)
        return scopes.get(scope, [])

    def uses(self, target: ast.Name) -> list[ast.Name]:
        """Where the variable that `target` assigns is read."""
        if target.id not in self._uses:
            self._uses[target.id] = defaultdict(list)
            for use in self.loads.get(target.id, ()):
                for first in self.bindings(use.id, use)[:1]:
                    self._uses[target.id][first].append(use)
        return self._uses[target.id][self.bindings(target.id, target)[0]]

    def assigned(self, binding: ast.AST) -> ast.expr | None:
        """The value in `name = value`, given the node of the name."""
        match self._source.parents[binding]:
            case ast.Assign(value=value) | ast.AnnAssign(value=value):
                return value
        return None

    def value(self, node: ast.expr) -> ast.expr:
        """What a variable holds, if it is assigned just once. Otherwise the node itself."""
        if isinstance(node, ast.Name) and len(found := self.bindings(node.id, node)) == 1:
            return self.assigned(found[0]) or node
        return node

    def imported(self, alias: ast.alias) -> str:
        """The full name of what an import loads. A relative one starts with a dot."""
        statement = self._source.parents[alias]
        if not isinstance(statement, ast.ImportFrom):
            return alias.name
        return "." * bool(statement.level) + ".".join(filter(None, [statement.module, alias.name]))

    def _meaning(self, name: str, at: ast.AST) -> str:
        meanings = set()
        for node in self.bindings(name, at):
            if isinstance(node, ast.alias):
                is_plain = isinstance(self._source.parents[node], ast.Import) and not node.asname
                meanings.add(name if is_plain else self.imported(node))
            elif not isinstance(self.assigned(node), ast.Constant):  # As after an ImportError.
                return ""
        if name == "torch" and not self.bindings(name, at):  # From a star import, or another cell.
            return name
        return meanings.pop() if len(meanings) == 1 else ""

    def resolve(self, node: ast.AST) -> str:
        """The full name of an imported thing, such as "torch.cuda.amp.autocast"; else ""."""
        if node not in self._resolved:
            name = ""
            if isinstance(node, ast.Name):
                name = self._meaning(node.id, node)
            elif isinstance(node, ast.Attribute) and (base := self.resolve(node.value)):
                name = f"{base}.{node.attr}"
            self._resolved[node] = name and _VENDOR_MODULE.sub(r"torch.\1", name)
        return self._resolved[node]

    def called(self, node: ast.AST) -> str:
        """The full name of the imported function that the node calls; else ""."""
        return self.resolve(node.func) if isinstance(node, ast.Call) else ""

    def name_of(self, module: str, at: ast.AST) -> str | None:
        """A name by which the module is surely imported by the time that `at` runs."""
        if all(self.imported(alias).partition(".")[0] != module for alias in self.aliases):
            return None
        for part in ast.walk(at) if isinstance(at, ast.expr) else ():
            if isinstance(part, ast.Name) and self.resolve(part) == module:
                return part.id
        holders = set(self._source.ancestors(at))
        for alias in self.aliases:
            if alias.name.partition(".")[0] == module:
                name, holder = bound_name(alias), self._source.parents[self._source.parents[alias]]
                is_earlier = holder in holders and alias.lineno <= getattr(at, "lineno", 0)
                if is_earlier and self._meaning(name, at) == module:
                    return name
        return None

    def free_name(self, module: str, *short: str) -> str:
        """A name under which the module can be imported without meeting another."""
        if "*" in self._bound:  # It may bring a short name, such as pyarrow's `pa`.
            short = ()
        numbered = (f"{module}_{number}" for number in itertools.count(2))
        return next(
            name for name in itertools.chain(short, [module], numbered) if self._fits(name, module)
        )

    def _fits(self, name: str, module: str) -> bool:
        if name not in self._bound:
            return name not in self.loads or name == module
        return all(
            isinstance(node, ast.alias) and self._meaning(name, node) == module
            for node in self._bound[name]
        )
