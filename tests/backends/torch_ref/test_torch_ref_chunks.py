"""The places that chunk maxima lead to, against a stable sort of the whole row."""

import math

import pytest
import torch

from sampling_torch_ref._chunks import CHUNK, Chunks


def hard_rows(width):
    generator = torch.Generator().manual_seed(width)
    normal = torch.randn(width, generator=generator)
    few_values = torch.tensor([-math.inf, -1.0, -0.0, 0.0])[torch.randint(4, (width,), generator=generator)]
    rising = torch.arange(width, dtype=torch.float32)
    return torch.stack(
        [
            normal,
            normal.round(),
            few_values,
            rising,
            -rising,
            torch.full((width,), -math.inf),
            torch.where(rising == width - 1, -5.0, -math.inf),
            torch.where(normal > 2, math.inf, normal),
            # Later chunks have the higher maxima, and earlier ones win the ties below them.
            torch.where(rising % (3 * CHUNK) == 2 * CHUNK, rising, 0.0),
        ]
    )


@pytest.mark.parametrize("width", [1, CHUNK - 1, CHUNK, CHUNK + 1, 8 * CHUNK, 40 * CHUNK + 1])
@pytest.mark.parametrize(
    "layout", [lambda rows: rows, lambda rows: rows.T.contiguous().T], ids=["rows", "columns"]
)
def test_places_rank_by_value_and_then_by_the_lower_place(width, layout):
    rows = hard_rows(width)
    ranking = (rows + 0.0).sort(descending=True, stable=True).indices
    chunks = Chunks(layout(rows))
    assert torch.equal(chunks.best, rows.amax(1, keepdim=True))
    assert torch.equal(chunks.first_place(), ranking[:, :1])
    for count in {min(count, width) for count in (1, 2, 7, 8, 9, 40, 41, CHUNK + 1, width)}:
        assert torch.equal(chunks.first_places(count), ranking[:, :count]), count
