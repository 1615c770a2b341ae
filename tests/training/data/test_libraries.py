"""Hugging Face's and TensorFlow's data, as one process meets it."""

import numpy as np
import pytest

import polyaccel as pa

pytestmark = pytest.mark.integration

ROWS = [{"ids": [i, i + 1, i + 2], "score": i / 2, "text": f"t{i}"} for i in range(5)]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_tables_lists_become_rows(backend, form, streaming):
    import datasets

    pa.set_backend(backend, "cpu")
    table = datasets.Dataset.from_list(ROWS)
    table = (table.to_iterable_dataset() if streaming else table).with_format(form)
    loader = pa.Loader(table, 2, workers=2)
    batches = [pa.to_numpy(loader.gather(batch)) for batch in loader]
    for key in ROWS[0]:
        values = [value for batch in batches for value in np.asarray(batch[key]).tolist()]
        assert values == [row[key] for row in ROWS]


def test_a_tables_lists_of_unequal_length_ask_for_padding():
    import datasets

    pa.set_backend("numpy")
    with pytest.raises(pa.errors.InvalidValueError, match=r"column 'ids' .* pads them"):
        list(pa.Loader(datasets.Dataset.from_dict({"ids": [[1], [1, 2]]}), 2))


@pytest.mark.parametrize("backend", ["numpy", "tensorflow"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_pipeline_of_samples_or_batches_keeps_its_strings(backend, is_batched):
    import tensorflow as tf

    pa.set_backend(backend, "cpu")
    pipeline = tf.data.Dataset.from_tensor_slices((np.arange(5), list("abcde")))
    loader = (
        pa.Loader(pipeline.batch(2), pad=True) if is_batched else pa.Loader(pipeline, 2, pad=True)
    )
    assert len(loader) == 3
    batches = [loader.gather(batch) for batch, _ in loader]
    assert [np.asarray(numbers).tolist() for numbers, _ in batches] == [[0, 1], [2, 3], [4]]
    assert [text for _, texts in batches for text in np.asarray(texts)] == b"a b c d e".split()
    with pytest.raises(pa.errors.InvalidValueError, match="Leave out workers"):
        pa.Loader(pipeline, 2, workers=1)


@pytest.mark.parametrize("stop", [1, 3, 4])
def test_a_pipeline_with_a_keras_layer_resumes_exactly_in_spite_of_peeks(stop):
    import keras
    import tensorflow as tf

    def make():
        pa.set_backend("tensorflow", "cpu")
        pa.set_seed(0)
        rows = tf.data.Dataset.from_tensor_slices(
            np.linspace(0, 1, 6, dtype="f").reshape(6, 1, 1, 1)
        )
        layer = keras.layers.RandomBrightness(0.5, value_range=(-1, 2), seed=1)
        return pa.Loader(rows.shuffle(6, seed=0).batch(2).map(layer).prefetch(1))

    def run(loader):
        next(iter(loader), None)
        while loader.epoch < 3:
            for batch in loader:
                yield batch.numpy().tolist(), loader.state_dict()

    batches, states = zip(*run(make()), strict=True)
    resumed = make()
    if stop != 4:
        next(iter(resumed))
    resumed.load_state_dict(states[stop - 1])
    assert len(batches) == 9
    assert [batch for batch, _ in run(resumed)] == list(batches[stop:])
