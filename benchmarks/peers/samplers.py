"""Each peer's ways to serve a mode, put together from its own kernels. Call them after `loading.load`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .engine import Engine
from .loading import flashinfer, tokenspeed, vllm

Tensor = torch.Tensor
Draw = Callable[[Engine, Tensor], Tensor]
"""Gives a token for each row of logits."""
Score = Callable[[Engine, Tensor, Tensor], Tensor]
"""Gives the logprob of each row's token."""
# TokenSpeed's engine takes its one-block kernels up to this vocabulary.
_COMPACT_VOCAB = 32_768


class Answer(NamedTuple):
    tokens: Tensor
    logprobs: Tensor | None = None


class Way(NamedTuple):
    """One way of one peer. Its name begins with the peer's."""

    call: Callable[[Engine, Tensor], Answer]
    has_tokenspeeds_penalties: bool = False
    """That kernel knows no prompt, and holds its strengths in bfloat16, so it keeps other tokens."""


def _flashinfer_odds(engine: Engine, logits: Tensor) -> Any:
    temperature = None if engine.params.temperature == 1 else engine.temperature
    return flashinfer("sampling").softmax(logits, temperature)


def _flashinfer_temperature(engine: Engine, logits: Tensor) -> Any:
    return flashinfer("sampling").sampling_from_probs(_flashinfer_odds(engine, logits), **engine.random)


def _flashinfer_from_logits(engine: Engine, logits: Tensor) -> Any:
    """This kernel takes no temperature, so it serves only a temperature of 1."""
    return flashinfer("sampling").sampling_from_logits(logits, **engine.random)


def _flashinfer_top_p(engine: Engine, logits: Tensor) -> Any:
    odds = _flashinfer_odds(engine, logits)
    return flashinfer("sampling").top_p_sampling_from_probs(odds, engine.top_p, **engine.random)


def _flashinfer_min_p(engine: Engine, logits: Tensor) -> Any:
    odds = _flashinfer_odds(engine, logits)
    return flashinfer("sampling").min_p_sampling_from_probs(odds, engine.min_p, **engine.random)


def _flashinfer_cluster(engine: Engine, logits: Tensor) -> Any:
    odds = _flashinfer_odds(engine, logits)
    return flashinfer("cake_sampling").top_k_top_p_sampling_from_probs(
        odds, engine.top_k, engine.top_p, top_k_max=engine.params.top_k, out=engine.out
    )


def _flashinfer_top_k_first(engine: Engine, logits: Tensor) -> Any:
    values, ids = flashinfer("topk").top_k(logits, engine.params.top_k, sorted=True, deterministic=True)
    return ids.gather(1, _flashinfer_top_p(engine, values).long()[:, None])[:, 0]


def _flashinfer_logprob(engine: Engine, logits: Tensor) -> Answer:
    """Its own `log_probs` needs a Blackwell GPU, but the odds that it draws from have the answer too."""
    odds, tokens = _flashinfer_odds(engine, logits), engine.scored
    if tokens is None:
        tokens = flashinfer("sampling").sampling_from_probs(odds, **engine.random)
    return Answer(tokens, odds.gather(1, tokens.long()[:, None])[:, 0].log())


def _tokenspeed_temperature(engine: Engine, logits: Tensor) -> Any:
    inputs = logits, engine.slots, engine.temperature, engine.seeds, engine.positions
    if engine.vocab_size <= _COMPACT_VOCAB:
        return tokenspeed("gumbel").gumbel_sample_from_pools_compact(*inputs, engine.out, block_size=4096)
    return tokenspeed("gumbel").gumbel_sample_from_pools(*inputs, *engine.winners, engine.out)


def _tokenspeed_min_p(engine: Engine, logits: Tensor) -> Any:
    inputs = logits, engine.slots, engine.temperature, engine.min_p, engine.seeds, engine.positions
    if engine.vocab_size <= _COMPACT_VOCAB:
        return tokenspeed("min_p").gumbel_sample_min_p_from_pools(*inputs, engine.out)
    return tokenspeed("min_p").gumbel_sample_min_p_from_pools_parallel(
        *inputs, *engine.winners, engine.row_bests, engine.out
    )


def _tokenspeed_top_p(engine: Engine, logits: Tensor) -> Any:
    inputs = logits, engine.slots, engine.temperature, engine.top_p, engine.seeds, engine.positions
    return tokenspeed("topp").gumbel_sample_top_p_parallel_from_pools(
        *inputs, *engine.top_p_room, engine.out, block_size=1024, num_attempts=3
    )


def _tokenspeed_top_k(engine: Engine, logits: Tensor) -> Any:
    filters = engine.temperature, engine.top_k, engine.top_p
    inputs = logits, engine.slots, *filters, engine.seeds, engine.positions
    return tokenspeed("topk_topp").gumbel_sample_top_k_top_p_from_pools(
        *inputs, *engine.candidates, engine.out, block_size=1024, top_k_pad=64
    )


def _tokenspeed_penalties(engine: Engine, logits: Tensor) -> Any:
    state = engine.counts, engine.bias, *engine.tokenspeed_penalties
    return tokenspeed("penalties").apply_penalties_logit_bias_inplace(logits.float(), engine.slots, *state)


def _tokenspeed_logprob(engine: Engine, logits: Tensor, tokens: Tensor) -> Any:
    return tokenspeed("logprobs").selected_token_logprobs(logits, tokens, engine.logprobs)


def _vllm_greedy(engine: Engine, logits: Tensor) -> Any:
    return vllm("worker.gpu.sample.greedy_argmax").greedy_argmax(logits)


def _vllm_temperature(engine: Engine, logits: Tensor, is_divided: bool = False) -> Any:
    inputs = logits, engine.slots, engine.temperature, engine.seeds, engine.positions
    divides = not is_divided and engine.params.temperature != 1
    return vllm("worker.gpu.sample.gumbel").gumbel_sample(*inputs, divides, False)


def _vllm_filtered(engine: Engine, logits: Tensor) -> Any:
    logits, params = logits.float(), engine.params
    if params.temperature != 1:
        vllm("worker.gpu.sample.gumbel").apply_temperature(logits, engine.slots, engine.temperature)
    if params.min_p:
        vllm("worker.gpu.sample.min_p").apply_min_p(logits, engine.slots, engine.min_p)
    if params.top_p < 1:
        top_k = engine.top_k if params.top_k else None
        logits = vllm("sample.ops.topk_topp_triton").apply_top_k_top_p_triton(
            logits, top_k, engine.top_p, has_topp_only_rows=top_k is None
        )
    return _vllm_temperature(engine, logits, is_divided=True)


def _vllm_penalties(engine: Engine, logits: Tensor) -> Tensor:
    logits, state = logits.float(), (*engine.vllm_penalties, engine.in_prompt, engine.counts)
    # The zeros say that no draft comes before any row.
    vllm("worker.gpu.sample.penalties").apply_penalties(
        logits, engine.slots, engine.zeros, engine.zeros, *state
    )
    return logits


def _vllm_logprob_and_rank(engine: Engine, logits: Tensor, tokens: Tensor) -> Any:
    return vllm("worker.gpu.sample.logprob").compute_topk_scores(logits, 0, tokens).logprobs[:, 0]


def _vllm_logprob(engine: Engine, logits: Tensor, tokens: Tensor) -> Any:
    return vllm("worker.gpu.sample.logprob").compute_token_logprobs(logits, tokens[:, None])[:, 0]


def _plain(draws: dict[str, Draw]) -> dict[str, Way]:
    def way(draw: Draw) -> Way:
        return Way(lambda engine, logits: Answer(draw(engine, logits)))

    return {name: way(draw) for name, draw in draws.items()}


def _penalized(draw: Draw, penalize: Draw) -> Way:
    def call(engine: Engine, logits: Tensor) -> Answer:
        tokens = draw(engine, penalize(engine, logits))
        if engine.appends:
            append = tokenspeed("penalties").accumulate_counts_inplace
            append(engine.counts, engine.slots, tokens, engine.ones)
        return Answer(tokens)

    return Way(call, penalize is _tokenspeed_penalties)


def _with_penalties(draws: dict[str, Draw]) -> dict[str, Way]:
    """FlashInfer has no penalties, so it borrows each of the others' kernels."""
    kernels: dict[str, Draw] = {"TokenSpeed": _tokenspeed_penalties, "vLLM": _vllm_penalties}
    ways = {}
    for name, draw in draws.items():
        if name in kernels:
            ways[name] = _penalized(draw, kernels[name])
        else:
            ways |= {f"{name}, {peer}'s penalties": _penalized(draw, each) for peer, each in kernels.items()}
    return ways


def _with_logprob(draw: Draw, score: Score) -> Way:
    """Scores the engine's tokens if it has some, and else those that it draws."""

    def call(engine: Engine, logits: Tensor) -> Answer:
        tokens = draw(engine, logits) if engine.scored is None else engine.scored
        return Answer(tokens, score(engine, logits, tokens))

    return Way(call)


_TEMPERATURE: dict[str, Draw] = {
    "FlashInfer": _flashinfer_temperature,
    "TokenSpeed": _tokenspeed_temperature,
    "vLLM": _vllm_temperature,
}
_TOP_P: dict[str, Draw] = {
    "FlashInfer": _flashinfer_top_p,
    "TokenSpeed": _tokenspeed_top_p,
    "vLLM": _vllm_filtered,
}
_TOP_K: dict[str, Draw] = {
    "FlashInfer cluster": _flashinfer_cluster,
    "FlashInfer top-k first": _flashinfer_top_k_first,
    "TokenSpeed": _tokenspeed_top_k,
    "vLLM": _vllm_filtered,
}
# We always give the rank too. Of the peers only vLLM does, and it is also timed without.
_LOGPROB = {
    "FlashInfer": Way(_flashinfer_logprob),
    "TokenSpeed": _with_logprob(_tokenspeed_temperature, _tokenspeed_logprob),
    "vLLM": _with_logprob(_vllm_temperature, _vllm_logprob_and_rank),
    "vLLM without the rank": _with_logprob(_vllm_temperature, _vllm_logprob),
}
WAYS: dict[str, dict[str, Way]] = {
    "text-full": _with_penalties(_TOP_K),
    "text-greedy+penalties": {
        "vLLM": _penalized(_vllm_greedy, _vllm_penalties),
        # TokenSpeed's engine would take a top-k of 1 here, which is much more work.
        "TokenSpeed, vLLM's argmax": _penalized(_vllm_greedy, _tokenspeed_penalties),
    },
    "text-temperature+penalties": _with_penalties(
        _TEMPERATURE | {"FlashInfer from logits": _flashinfer_from_logits}
    ),
    "text-top-p": _plain(_TOP_P),
    "text-top-p+penalties": _with_penalties(_TOP_P),
    "text-logprob": _LOGPROB,
    "text-score": _LOGPROB,
    "full": _with_penalties(_TOP_K),
    "top-k+top-p": _plain(_TOP_K),
    "top-p": _plain(_TOP_P),
    "top-p-flat": _plain(_TOP_P),
    "min-p": _plain(
        {"FlashInfer": _flashinfer_min_p, "TokenSpeed": _tokenspeed_min_p, "vLLM": _vllm_filtered}
    ),
    "temperature": _plain(_TEMPERATURE),
    "greedy": _plain({"vLLM": _vllm_greedy}),
    "top-p-real": _plain(_TOP_P),
}
