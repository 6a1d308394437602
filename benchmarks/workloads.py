"""The rows and requests that the benchmarks sample."""

from typing import Any

import torch

from sampling_core import Request, SamplingParams

HEAD = 64
HISTORY = 512
PENALTIES = {"repetition_penalty": 1.125, "frequency_penalty": 0.125, "presence_penalty": 0.25}
MODES: dict[str, dict[str, Any]] = {
    "full": {"top_k": 50, "top_p": 0.9, **PENALTIES},
    "top-k+top-p": {"top_k": 50, "top_p": 0.9},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "temperature": {},
    "greedy": {"temperature": 0},
}


def peaked_logits(rows: int, vocab_size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A Gaussian bulk under a head of likely tokens, and the head's ids.

    The best token has probability 0.2 to 0.9. Of the rest, the head takes four fifths, by a power law.
    """
    logits = 2 * torch.randn(rows, vocab_size, device=device)
    best = torch.empty(rows, 1, device=device).uniform_(0.2, 0.9)
    shares = torch.arange(2, HEAD + 1, device=device) ** -1.5
    head = torch.cat([best, 0.8 * (1 - best) * shares / shares.sum()], dim=1)
    ids = torch.rand(rows, vocab_size, device=device).topk(HEAD).indices
    heights = (head / (0.2 * (1 - best))).log() + logits.logsumexp(1, keepdim=True)
    return logits.scatter_(1, ids, heights).bfloat16(), ids


def requests_for(head: torch.Tensor, vocab_size: int, params: dict[str, Any]) -> list[Request]:
    """Each has a history in which 32 tokens come from its row's head, so that the penalties matter."""
    history = torch.randint(vocab_size, (len(head), HISTORY))
    history[:, :32] = head.cpu().gather(1, torch.randint(HEAD, (len(head), 32)))
    return [
        Request(row, SamplingParams(**{"temperature": 0.8, **params}, seed=row), output=output)
        for row, output in enumerate(history.numpy())
    ]
