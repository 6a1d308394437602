"""Request.from_fields."""

import numpy as np
import pytest
import torch

from sampling_core import InvalidParams, Request, SamplingParams

IDS = [None, "a", 0, None, "c"]


def field_of(name, **fields):
    return [row and getattr(row.params, name) for row in Request.from_fields(IDS, **fields)]


def test_a_scalar_reaches_every_active_row():
    assert field_of("top_k", top_k=5) == [None, 5, 5, None, 5]
    assert field_of("top_p", top_p=torch.tensor(0.5)) == [None, 0.5, 0.5, None, 0.5]


@pytest.mark.parametrize("seed", [0, 7])
def test_a_scalar_seed_reaches_only_the_first_active_row(seed):
    assert field_of("seed", seed=seed) == [None, seed, None, None, None]
    assert Request.from_fields([None], seed=seed) == [None]


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_a_list_gives_each_row_its_own_and_idle_rows_are_not_read(kind):
    assert field_of("top_k", top_k=kind([-9, 1, 2, -9, 3])) == [None, 1, 2, None, 3]


def test_ranges_are_lists():
    assert [row.params.seed for row in Request.from_fields(range(3), seed=range(4, 7))] == [4, 5, 6]


def test_none_is_the_default_and_histories_go_with_their_rows():
    first, second = Request.from_fields(torch.tensor([4, 5]), [[1, 2], None], [None, [3]], top_p=[None, 0.5])
    assert (first.id, first.params, first.prompt, first.output) == (4, SamplingParams(), [1, 2], ())
    assert (second.id, second.params.top_p, second.prompt, second.output) == (5, 0.5, (), [3])


def test_a_field_that_is_itself_a_list_is_per_row_only_one_level_deeper():
    assert field_of("stop_token_ids", stop_token_ids=[1, 2, 3, 4, 5])[1] == (1, 2, 3, 4, 5)
    assert field_of("stop_token_ids", stop_token_ids=[None, [1], [2, 3], None, None])[1:3] == [(1,), (2, 3)]
    assert field_of("bad_words", bad_words=[[1], [2, 3]])[4] == ((1,), (2, 3))
    assert field_of("bad_words", bad_words=[[], [[1]], [[2, 3]], [], None])[1:3] == [((1,),), ((2, 3),)]
    for name in ("dry_breaker_ids", "no_repeat_ngram_exempt_ids"):
        assert field_of(name, **{name: [1, 2, 3, 4, 5]})[1] == (1, 2, 3, 4, 5)
        assert field_of(name, **{name: [None, [1], [2, 3], None, []]})[1:] == [(1,), (2, 3), None, ()]
    assert field_of("logit_bias", logit_bias={3: 1.0})[2] == {3: 1.0}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"top_k": [1, 2, 3]}, "top_k has 3 entries, but ids has 5"),
        ({"seed": [1]}, "seed has 1 entries, but ids has 5"),
        ({"temperature": []}, "temperature has 0 entries"),
        ({"prompts": [[1]]}, "prompts has 1 entries"),
        ({"outputs": 3}, "outputs must be a list"),
        ({"top_p": [1, 1, 90, 1, 1]}, "row 2: top_p must be"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_mistakes_are_refused_by_name(arguments, complaint):
    with pytest.raises(InvalidParams, match=complaint):
        Request.from_fields(IDS, **arguments)
