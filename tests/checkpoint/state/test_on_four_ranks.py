"""One launch of ranks/hand_sharded.py."""

import pytest

from tests.checkpoint.test_ranks import Launch

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return Launch("hand_sharded.py", 4, tmp_path_factory.mktemp("hand_sharded"))


def test_each_layout_resumes_from_another(ranks):
    for result in ranks["chain"]:
        assert isinstance(result, list), result
        errors, warnings = result
        assert len(errors) == 8 and max(errors.values()) < 1e-5, errors
        # The script splits layers by hand, which the layout rightly remarks on.
        assert [warning for warning in warnings if "splits layers" not in warning] == []


def test_a_rank_reads_only_its_shards_even_to_cast_them(ranks):
    assert ranks["own_shards"] == [1024] * 4


def test_large_shards_load_exactly_whatever_their_axis(ranks):
    assert ranks["large_shards"] == [[True] * 12] * 4


def test_what_differs_between_ranks_is_named_once(ranks):
    alike, position, again, weights, shards, _ = ranks["differing"][0]
    assert alike == again == []
    for (warning,), name in [
        (position, "stream.at"),
        (weights, "model.0.weight"),
        (shards, "norm"),
    ]:
        assert f"different values of {name}. " in warning
    assert all(result[-1] for result in ranks["differing"])  # Each got its own weights back.


def test_ranks_that_now_share_a_batch_draw_the_same_numbers(ranks):
    shared, own = zip(*ranks["random_state"], strict=True)
    assert len({draw for draw, _ in shared}) == 1 and shared[0][1] == 0
    assert own[0][0] == own[1][0] != own[2][0] == own[3][0] and own[0][1] == 1


def test_one_rank_saves_zero_alone_only_once_the_script_has_gathered_it(ranks):
    refusal, steps = ranks["zero_alone"][0]
    assert "optimizer: it is spread over the ranks" in refusal
    assert steps == [2] * 6
