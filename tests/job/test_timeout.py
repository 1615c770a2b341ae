"""The ways in which people write a timeout."""

from datetime import timedelta

import pytest

from polyaccel.errors import InvalidValueError
from polyaccel.job.timeout import read_timeout


@pytest.mark.parametrize("text", ["5400", "5.4e3", "90m", " 90 Min ", "1.5h", "1h 30m", "5400s"])
def test_a_time_is_read_from_the_variable_and_the_argument(monkeypatch, text):
    monkeypatch.setenv("POLYACCEL_TIMEOUT", text)
    assert read_timeout(None) == read_timeout(text) == read_timeout(timedelta(minutes=90)) == 5400


@pytest.mark.parametrize("text", ["30:00", "1h30", "m", "-5m", "0s", "nan", "999d", "10ms"])
def test_an_ambiguous_or_impossible_time_is_refused(text):
    with pytest.raises(InvalidValueError, match="such as 30m"):
        read_timeout(text)
