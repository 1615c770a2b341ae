import os

import numpy as np
import pytest

from polyaccel.checkpoint.storage import local


@pytest.mark.parametrize("seed", range(5))
def test_writes_of_any_size_reach_the_file_in_whole_pages(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    pieces = [rng.bytes(size) for size in rng.choice([0, 1, 7, 15, 16, 17, 32, 100], 60)]
    sizes, write = [], os.write
    monkeypatch.setattr(local, "_PAGE", 16)
    monkeypatch.setattr(os, "write", lambda fd, data: sizes.append(len(data)) or write(fd, data))
    with local.LocalStorage(tmp_path / "file").create() as put:
        for piece in pieces:
            put(piece)
    assert (tmp_path / "file").read_bytes() == b"".join(pieces)
    assert {size % 16 for size in sizes[:-1]} == {0}
