import functools

import over_ranks
import pytest


@pytest.fixture(scope="session")
def group_of():
    return functools.cache(over_ranks.Group)


@pytest.fixture
def spread(monkeypatch, group_of):
    """Gives the name of a backend that spreads another over so many ranks."""
    return lambda backend, ranks, *width: over_ranks.offer(monkeypatch, backend, group_of(ranks), *width)


@pytest.fixture(params=["torch_ref", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param
