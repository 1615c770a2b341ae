"""`mapping` over random trees, against the same rules applied to a flat list of names."""

import itertools
import random
from collections import OrderedDict, deque

import pytest

from polyaccel.checkpoint.format.source import named_leaves
from polyaccel.checkpoint.load.mapping import apply_mapping
from polyaccel.errors import CheckpointMismatchError


def random_name(chance):
    return ".".join(chance.choices("ab01", k=chance.randint(1, 2)))


def random_tree(chance, numbers, depth=0):
    if depth == 3 or (depth and chance.random() < 0.35):
        return next(numbers)
    children = [random_tree(chance, numbers, depth + 1) for _ in range(chance.randint(1, 3))]
    return children if chance.random() < 0.3 else {random_name(chance): c for c in children}


def renamed(name, rules):
    fits = [rule for rule in rules if f"{name}.".startswith(f"{rule}.")]
    if not fits:
        return name
    rule = max(fits, key=len)
    return None if rules[rule] is None else (rules[rule] + name[len(rule) :]).lstrip(".")


def test_each_leaf_gets_its_new_name_and_no_two_get_the_same():
    chance, outcomes = random.Random(0), set()
    for _ in range(3000):
        tree = random_tree(chance, itertools.count(1))
        leaves = list(named_leaves(tree))
        if len(dict(leaves)) < len(leaves):
            continue
        parts = chance.choice(leaves)[0].split(".")
        prefix = ".".join(parts[: chance.randint(1, len(parts))])
        rules = {prefix: chance.choice([None, "", random_name(chance)])}
        expected = [(new, n) for name, n in leaves if (new := renamed(name, rules)) is not None]
        names = [name for name, _ in expected]
        if len(set(names)) < len(names):
            outcomes.add("refused")
            with pytest.raises(CheckpointMismatchError, match="two entries"):
                apply_mapping(tree, rules)
        elif names and all(names) and not any(a.startswith(f"{b}.") for a in names for b in names):
            outcomes.add("renamed")
            assert dict(named_leaves(apply_mapping(tree, rules))) == dict(expected), (tree, rules)
    assert outcomes == {"refused", "renamed"}


def test_a_container_that_no_rule_touches_keeps_its_type():
    mapped = apply_mapping({"recent": deque([1], 3), "old": 2}, {"old": "new"})
    assert (mapped["recent"].maxlen, mapped["new"]) == (3, 2)


def test_the_containers_around_a_renamed_key_keep_their_classes():
    def tree(key):
        return OrderedDict(layers=[{key: 1}, ({"w": 2}, [])])

    assert repr(apply_mapping(tree("w"), {"layers.0.w": "layers.0.k"})) == repr(tree("k"))
