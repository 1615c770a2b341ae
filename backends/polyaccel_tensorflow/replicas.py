"""What a user's `tf.distribute` strategy, with several replicas in a process, means for a call."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from polyaccel.plugin import errors


def is_mirrored(variable: Any) -> bool:
    """Whether a strategy made the variable, and so has placed its copies."""
    return isinstance(variable, tf.Variable) and isinstance(
        variable, tf.distribute.DistributedValues
    )


def is_per_replica(cls: type) -> bool:
    """Whether `cls` is that of a result of `strategy.run`, or of a distributed dataset's batch."""
    return issubclass(cls, tf.distribute.DistributedValues) and not issubclass(cls, tf.Variable)


def refuse_per_replica(value: Any) -> None:
    if is_per_replica(type(value)):
        raise errors.UnsupportedError(
            f"This {type(value).__name__} holds a value for each replica of a tf.distribute "
            "strategy. Make one tensor of it first, with strategy.gather(value, axis=0) or "
            "strategy.reduce."
        )


def in_replica() -> bool:
    """Whether this is inside `strategy.run`, and there are other replicas."""
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def refuse_in_replica(subject: str, way_out: str) -> None:
    if in_replica():
        raise errors.UnsupportedError(
            f"{subject} inside strategy.run would not see the other replicas. {way_out}"
        )
