import json
import os
import random

import numpy as np
import pytest

import polyaccel
from polyaccel import errors
from polyaccel.devices import seeding
from polyaccel.job import group
from tests.processes import python


def draw(framework, resumable_only=False):
    """One number from every generator that a script in the framework might use."""
    numbers = [random.random(), random.gauss(), np.random.standard_normal()]
    if framework == "torch":
        import torch

        numbers.append(torch.rand(()))
    elif framework == "jax":
        import jax

        numbers.append(jax.random.uniform(polyaccel.next_key()))
    elif framework == "tensorflow":
        import keras
        import tensorflow as tf

        numbers += [tf.random.get_global_generator().uniform(()), keras.random.uniform(())]
        numbers.append(keras.initializers.RandomNormal()(()))
        if not resumable_only:
            numbers.append(tf.random.uniform(()))
    return [float(number) for number in numbers]


def after_seed(framework, seed, **options):
    polyaccel.set_seed(seed, **options)
    return draw(framework)


def assert_all_differ(runs):
    for column in zip(*runs, strict=True):
        assert len(set(column)) == len(runs)


def test_a_seed_repeats_every_generator_and_no_two_seeds_collide(framework):
    seeds = [0, 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**64 - 1]
    runs = [after_seed(framework, seed) for seed in seeds]
    assert runs == [after_seed(framework, np.uint64(seed)) for seed in seeds]
    assert_all_differ(runs)


def test_the_numbers_are_those_of_the_frameworks_own_call(framework):
    ours = after_seed(framework, 7)
    random.seed(7)
    np.random.seed(7)
    if framework == "torch":
        import torch

        torch.manual_seed(7)
    elif framework == "tensorflow":
        import keras
        import tensorflow as tf

        keras.utils.set_random_seed(7)
        tf.random.set_global_generator(tf.random.Generator.from_seed(7))
    theirs = draw(framework)
    if framework == "jax":
        import jax

        theirs[-1] = float(jax.random.uniform(jax.random.split(jax.random.key(7))[1]))
    assert ours == theirs


def test_ranks_have_their_own_streams_only_when_asked(framework, monkeypatch):
    own, common = [], []
    for seed, rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:  # seed + rank would collide.
        monkeypatch.setattr(group, "get_topology", lambda rank=rank: group.Topology(rank, 2))
        own.append(after_seed(framework, seed, per_rank=True))
        common.append(after_seed(framework, 5))
    assert_all_differ(own)
    assert common == [common[0]] * 4


@pytest.mark.parametrize("warm", [False, True])
def test_saved_state_resumes_every_stream(framework, warm):
    polyaccel.set_seed(3)
    if warm:
        draw(framework)
    state = polyaccel.get_rng_state()
    expected = draw(framework, resumable_only=True)
    after_seed(framework, 4)
    polyaccel.set_rng_state(state)
    assert draw(framework, resumable_only=True) == expected


def test_tensorflows_ops_do_not_replay_after_any_resume():
    import tensorflow as tf

    polyaccel.set_backend("tensorflow", "cpu")
    state, drawn = None, []
    for _ in range(3):
        polyaccel.set_seed(0)
        if state is not None:
            polyaccel.set_rng_state(state)
        traced = tf.function(lambda: tf.random.uniform(()), autograph=False)
        drawn += [float(traced()), float(tf.random.uniform(()))]
        state = polyaccel.get_rng_state()
    polyaccel.set_rng_state(state)
    assert len({*drawn, float(traced())}) == 7


def test_noise_splits_by_data_rank_once_a_model_is_parallel(framework, monkeypatch):
    def noise(rank, is_parallel=True):
        monkeypatch.setattr(group, "get_topology", lambda: group.Topology(rank, 3))
        polyaccel.set_seed(0)
        if is_parallel:
            seeding.split_noise_by_rank()
        seeding.start_noise()
        return draw(framework)

    alone = noise(1, is_parallel=False)
    runs = [noise(rank) for rank in range(3)]
    assert runs[0] == alone and runs[1] == noise(1)
    if framework == "jax":  # One program runs over all ranks' rows, with one key.
        assert len({run.pop() for run in runs}) == 1
    assert_all_differ(runs)


def test_a_releases_state_is_split_again_in_a_process_that_had_split(monkeypatch):
    polyaccel.set_backend("numpy")
    monkeypatch.setattr(group, "get_topology", lambda: group.Topology(1, 2))
    polyaccel.set_seed(0)
    state = {key: value for key, value in polyaccel.get_rng_state().items() if key != "derived"}
    seeding.split_noise_by_rank()
    seeding.start_noise()
    own = draw("numpy")
    seeding.resume_rng_state(state, same_ranks=True)
    seeding.start_noise()
    assert draw("numpy") == own


def test_reading_the_state_disturbs_no_stream(framework):
    expected = after_seed(framework, 3)
    polyaccel.set_seed(3)
    polyaccel.get_rng_state()
    assert draw(framework) == expected


def test_a_seed_reaches_a_framework_that_is_selected_later(trainer):
    expected = after_seed(trainer, 11)
    polyaccel.set_backend("numpy")
    polyaccel.set_seed(11)
    polyaccel.set_backend(trainer)
    assert draw(trainer) == expected
    polyaccel.set_backend(trainer)
    assert_all_differ([draw(trainer), expected])


def test_bad_input_is_refused():
    polyaccel.set_backend("numpy")
    for seed in (-1, 2**64):
        with pytest.raises(errors.InvalidValueError, match=r"\[0, 2\*\*64\)"):
            polyaccel.set_seed(seed)
    for seed in (1.0, "1", None, True):
        with pytest.raises(errors.InvalidTypeError, match="must be an integer"):
            polyaccel.set_seed(seed)
    with pytest.raises(errors.UnsupportedError, match="no random keys"):
        polyaccel.next_key()
    with pytest.raises(errors.InvalidValueError, match="is from torch on cpu"):
        polyaccel.set_rng_state(polyaccel.get_rng_state() | {"framework": "torch"})


def test_next_key_refuses_to_be_frozen_into_a_compiled_function():
    import jax

    polyaccel.set_backend("jax", "cpu")
    expected = after_seed("jax", 1)
    polyaccel.set_seed(1)
    with pytest.raises(errors.UnsupportedError, match="same key on every call"):
        jax.jit(lambda: polyaccel.next_key())()
    assert draw("jax") == expected


def test_determinism_is_switched_on_kept_and_switched_off(trainer, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def is_on():
        if trainer == "torch":
            import torch

            return torch.are_deterministic_algorithms_enabled()
        if trainer == "tensorflow":
            from tensorflow.python.framework import config

            return config.is_op_determinism_enabled()
        return "deterministic_ops=true" in os.environ["XLA_FLAGS"]

    seen = []
    for choice in (True, None, False):
        polyaccel.set_seed(0, deterministic=choice)
        seen.append(is_on())
    assert seen == [True, True, False]


WORKERS = """
import json, random, numpy as np, torch, polyaccel
from polyaccel.job import group

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return [random.random(), np.random.rand(), torch.rand(()).item()]

def run(rank):
    group.get_topology = lambda: group.Topology(rank, 2)
    polyaccel.set_seed(0)
    loader = torch.utils.data.DataLoader(
        Noise(), None, num_workers=2, worker_init_fn=polyaccel.seed_worker,
        multiprocessing_context="fork",
    )
    return [sample for epoch in range(2) for sample in loader]

print(json.dumps([run(0), run(1), run(0)]))
"""


def test_workers_differ_by_rank_worker_and_epoch_and_repeat():
    first, second, again = json.loads(python(WORKERS).stdout)
    assert len(first) == 4
    assert_all_differ(first + second)
    assert again == first


def test_a_seed_set_inside_use_backend_reaches_the_outer_framework():
    import torch

    polyaccel.set_backend("torch", "cpu")
    with polyaccel.use_backend("numpy"):
        polyaccel.set_seed(5)
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))


def test_a_later_seed_leaves_determinism_as_it_is():
    import torch

    polyaccel.set_backend("numpy")
    polyaccel.set_seed(0, deterministic=True)
    polyaccel.set_seed(1)
    try:
        polyaccel.set_backend("torch", "cpu")
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    polyaccel.set_seed(2)
    assert not torch.are_deterministic_algorithms_enabled()
