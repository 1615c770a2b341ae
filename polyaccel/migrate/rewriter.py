"""Walks a file's tree from the top, offering each node to the rules, and collects the edits."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from polyaccel.migrate import layout
from polyaccel.migrate.findings import Note, Status
from polyaccel.migrate.names import Names, bound_name
from polyaccel.migrate.project import KIND, Project, last_moment_to_start
from polyaccel.migrate.source import (
    Edit,
    Source,
    any_between,
    apply,
    comments_in,
    line_of,
    parse_expression,
)

# From the loosest binding to the tightest. Any other expression is tighter still.
_PRECEDENCE = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.BinOp, ast.Await)
_TAKES_ANY = (ast.stmt, ast.keyword, ast.arguments, ast.withitem, ast.List, ast.Tuple, ast.Dict)
_DEVICE_BLOCK = re.compile(rf"torch\.{KIND}\.device(_of)?")
_DEVICE_ERRORS = re.compile(r"Exception|(Assertion|Attribute|Runtime|Type)Error")
_TYPE_ALIAS = re.compile(r"\b(\w+) *=[\s(]*[\w.]*Tensor\b(?!\()")
_SCRIPTED = re.compile(r"torch\.jit\.(script\w*|export)|triton\..*")


class Rule(NamedTuple):
    """`apply` gives a node's new text, or an edit around the node, or None to leave it."""

    code: str
    nodes: tuple[type[ast.AST], ...]
    apply: Callable[[Any, Rewriter], str | Edit | None]


def rule(
    code: str, *nodes: type[ast.AST]
) -> Callable[[Callable[[Any, Rewriter], str | Edit | None]], Rule]:
    """Make a function the rule for these types of node. Its findings have this code."""
    return lambda function: Rule(code, nodes, function)


@dataclass
class Outcome:
    """What becomes of a node. `imports` are the modules that its edits need."""

    edits: list[Edit] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)

    def add(self, other: Outcome) -> None:
        self.edits += other.edits
        self.notes += other.notes
        self.imports |= other.imports


_UNTOUCHED = Outcome()


class Rewriter:
    """One file's rewrite, and what a rule needs to write its text.

    A rule takes the text of the parts that it keeps from `text`, which rewrites them and keeps
    their findings. The parts that it drops are never reported.

    Args:
        words: What a line must hold to be looked at.
        inspect: Says why a node that no rule took needs attention.
    """

    def __init__(
        self,
        source: Source,
        project: Project,
        module: str,
        rules: Sequence[Rule],
        words: re.Pattern[str],
        inspect: Callable[[ast.AST, Rewriter], Iterable[Note]],
    ) -> None:
        self.source, self.project, self.module = source, project, module
        self.names = Names(source)
        self.new_names = {
            "polyaccel": self.names.free_name("polyaccel", "pa"),
            "torch": self.names.free_name("torch"),
        }
        self._rules: dict[type[ast.AST], list[Rule]] = defaultdict(list)
        for each in rules:
            for node in each.nodes:
                self._rules[node].append(each)
        self.last_moment_to_start = last_moment_to_start(source.text)
        self._inspect = inspect
        self._marked = self._lines_to_look_at(words)
        self._outcomes: dict[ast.AST, Outcome] = {}
        self._drafts: list[tuple[ast.AST, Outcome]] = []

    def _lines_to_look_at(self, words: re.Pattern[str]) -> list[int]:
        """Those that hold one of the words, or a name for an import or a type that does."""
        source, names = self.source, self.names
        lines = {source.line_at(match.start()) for match in words.finditer(source.text)}
        imports = [each for each in names.aliases if words.search(names.imported(each))]
        lines |= {each.lineno for each in imports}
        aliases = set(map(bound_name, imports))
        aliases |= set(_TYPE_ALIAS.findall(source.text) if "Tensor" in source.text else ())
        for name in aliases - {"torch"}:
            lines |= {use.lineno for use in names.loads.get(name, ())}
        return sorted(lines)

    def outcome(self, node: Any) -> Outcome:
        """What becomes of the node. Asking does not commit a rule to keeping it."""
        if hasattr(node, "lineno"):
            first = (getattr(node, "decorator_list", None) or [node])[0].lineno
            if not any_between(self._marked, first, node.end_lineno):
                return _UNTOUCHED
        elif not node._fields:
            return _UNTOUCHED
        if node not in self._outcomes:
            self._outcomes[node] = _UNTOUCHED  # A rule may ask about a block that holds its node.
            self._outcomes[node] = self._rewritten(node) or self._kept(node)
        return self._outcomes[node]

    def _kept(self, node: ast.AST) -> Outcome:
        result = Outcome(notes=list(self._inspect(node, self)))
        if isinstance(node, ast.Attribute) and self.names.resolve(node):
            return result  # Its parts are parts of one name.
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.JoinedStr) and isinstance(child, ast.Constant)):
                result.add(self.outcome(child))
        return result

    def _rewritten(self, node: Any) -> Outcome | None:
        for each in self._rules.get(type(node), ()):
            self._drafts.append((node, draft := Outcome()))
            new = each.apply(node, self)
            self._drafts.pop()
            if new is None:
                continue
            if isinstance(new, str):
                new = Edit(self.source.start(node), self.source.end(node), self._fit(new, node))
            if self.is_open(node) and not self._lost_comments(new):
                return Outcome([new], [Note(each.code, line_of(node)), *draft.notes], draft.imports)
        return None

    def is_open(self, node: Any) -> bool:
        """Whether the node is in a place where anything may be rewritten."""
        is_block = isinstance(node, ast.stmt)
        if self.source.is_silenced(line_of(node), node.end_lineno if is_block else None):
            return False
        if _is_probe(self.source.statement(node), self.source):
            return False
        for outer in self.source.ancestors(node):
            if isinstance(outer, ast.FormattedValue) and not self._is_placed(node, outer):
                return False
            if isinstance(outer, ast.With) and any(
                _DEVICE_BLOCK.fullmatch(self.names.called(item.context_expr))
                for item in outer.items
            ):
                return False  # Selecting a device in there would undo the block's own choice.
            if outer in self._scripted:
                return False
        return True

    def _is_placed(self, node: ast.AST, field: ast.FormattedValue) -> bool:
        """Whether a part of an f-string is where the parser says, and is not printed as text."""
        if re.match(r"[\s)]*=", self.source.text[self.source.end(field.value) :][:20]):
            return False
        try:
            return ast.dump(parse_expression(self.source.of(node))) == ast.dump(node)
        except SyntaxError:
            return False

    @cached_property
    def _scripted(self) -> set[ast.AST]:
        """The definitions that TorchScript or Triton compiles, and which cannot call polyaccel."""
        found: set[ast.AST] = set()
        for node in self.source.parents if "jit" in self.source.text else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                if any(_SCRIPTED.match(self.names.resolve(each)) for each in node.decorator_list):
                    found.add(node)
            elif isinstance(node, ast.Call) and _SCRIPTED.match(self.names.called(node)):
                for argument in node.args[:1]:
                    for part in ast.walk(self.names.value(argument)):
                        if isinstance(part, ast.Name):
                            found.update(self.names.bindings(part.id, part))
        return found

    def _lost_comments(self, edit: Edit) -> list[str]:
        if "#" not in self.source.text[edit.start : edit.end]:
            return []
        kept = {match[0] for match in comments_in(edit.new)}
        old = comments_in(self.source.text, edit.start, edit.end)
        return [match[0] for match in old if match[0] not in kept]

    def with_comments_above(self, edit: Edit, statement: ast.stmt) -> Edit:
        """The edit of a statement, with the comments that it would lose put before it."""
        ending = self.source.newline(statement.lineno) + (self.source.indent(statement) or "")
        return edit._replace(new="".join(c + ending for c in self._lost_comments(edit)) + edit.new)

    def _fit(self, new: str, node: ast.AST) -> str:
        """The text, in parentheses if it would otherwise bind to what is around the node."""
        parent, source = self.source.parents[node], self.source
        is_argument = isinstance(parent, ast.Call) and node is not parent.func
        if is_argument or isinstance(parent, _TAKES_ANY):
            return new
        if source.text[source.start(node) - 1] == "(" and source.text[source.end(node)] == ")":
            return new
        top = parse_expression(new)
        return new if _precedence(top) > min(_precedence(parent), 6) else f"({new})"

    def between(self, start: int, end: int, nodes: Iterable[ast.AST], keep: bool = True) -> str:
        """The new text of a stretch that holds these nodes. With `keep`, so are their findings."""
        result = self.outcome_of_all(nodes)
        if keep:
            self._drafts[-1][1].add(result)
        return apply(self.source.text, result.edits, start, end)

    def outcome_of_all(self, nodes: Iterable[ast.AST]) -> Outcome:
        result = Outcome()
        for node in nodes:
            result.add(self.outcome(node))
        return result

    def has_rewrite(self, nodes: Iterable[ast.AST]) -> bool:
        return any(note.status is Status.REWRITTEN for note in self.outcome_of_all(nodes).notes)

    def text(self, node: ast.AST) -> str:
        """The new text of a part that the rule keeps."""
        return self.between(self.source.start(node), self.source.end(node), [node])

    def operand(self, node: ast.AST) -> str:
        """`text`, in parentheses unless it is a single term."""
        text = self.text(node)
        return text if _precedence(parse_expression(text)) == len(_PRECEDENCE) else f"({text})"

    def call(self, node: ast.Call, function: str, arguments: Sequence[str]) -> str:
        """A call of `function`, laid out as the one that it replaces."""
        old = self.source.text[self.source.end(node.func) : self.source.end(node)]
        return function + layout.argument_list(old if old.startswith("(") else "()", arguments)

    def method(self, node: ast.Call, name: str, arguments: Sequence[str]) -> str:
        """A call of another method on the same receiver."""
        assert isinstance(node.func, ast.Attribute)
        start, dot = self.source.start(node.func), self.source.end(node.func) - len(node.func.attr)
        return self.call(node, self.between(start, dot, [node.func.value]) + name, arguments)

    def string(self, word: str) -> str:
        """A literal, in the file's usual quotes unless it stands in an f-string that has them."""
        quote = self.source.quote
        for outer in self.source.ancestors(self._drafts[-1][0]):
            if isinstance(outer, ast.JoinedStr):
                quote = "'" if self.source.of(outer).endswith('"') else '"'
        return f"{quote}{word}{quote}"

    def _module(self, module: str) -> str:
        node, draft = self._drafts[-1]
        if name := self.names.name_of(module, node):
            return name
        draft.imports.add(module)
        return self.new_names[module]

    @property
    def pa(self) -> str:
        """polyaccel's name in the new text."""
        return self._module("polyaccel")

    @property
    def torch(self) -> str:
        """torch's name in the new text."""
        return self._module("torch")

    @property
    def kind(self) -> str:
        """The selected kind of device as a string, which like "cuda" means the current one."""
        return f"{self.pa}.get_device().type"

    def device(self, index: str | None = None) -> str:
        """The device to use at once: the one of that index, or the current one."""
        if index is None and "switches_device" in self.project.traits:
            return self.kind  # In a replica of DataParallel, the current one is not the rank's.
        if index and re.fullmatch(rf"{self.pa}\.get_device\(\w*\)(\.type)?", index):
            return index
        return f"{self.pa}.get_device({index or ''})"

    def on_accelerator(self, holds: bool = True) -> str:
        return f"{self.kind} {'!=' if holds else '=='} {self.string('cpu')}"


def _is_probe(statement: ast.stmt, source: Source) -> bool:
    """Whether a short `try` may run it to find out, by its failing, that there is no device."""
    block = source.parents[statement]
    if not isinstance(block, ast.Try) or statement not in block.body or len(block.body) > 3:
        return False
    return not isinstance(statement, ast.If) and any(
        (handler.type is None or _DEVICE_ERRORS.search(ast.unparse(handler.type)))
        and not any(isinstance(part, ast.Raise) for part in ast.walk(handler))
        for handler in block.handlers
    )


def _precedence(node: ast.AST) -> int:
    if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
        return _PRECEDENCE.index(ast.Await)
    if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom):
        return 0
    return _PRECEDENCE.index(type(node)) if type(node) in _PRECEDENCE else len(_PRECEDENCE)


def by_name(call: ast.Call, *parameters: str) -> dict[str, ast.expr] | None:
    """A call's arguments by parameter, in order; None if it has others, or unpacks some."""
    if len(call.args) > len(parameters) or any(isinstance(a, ast.Starred) for a in call.args):
        return None
    if any(keyword.arg not in parameters for keyword in call.keywords):
        return None
    named = {str(keyword.arg): keyword.value for keyword in call.keywords}
    return dict(zip(parameters, call.args, strict=False)) | named
