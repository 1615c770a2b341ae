import pytest

from polyaccel.job.topology import Topology
from polyaccel.training.data import loader as loaders


@pytest.fixture
def as_rank(monkeypatch):
    """Makes this process one of several ranks, for what needs no collective."""
    monkeypatch.setattr(loaders, "announce", lambda batch: None)
    return lambda *place: monkeypatch.setattr(loaders, "get_topology", lambda: Topology(*place))
