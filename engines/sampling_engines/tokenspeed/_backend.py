"""A `SamplingBackend` of TokenSpeed's. Its pool indices are the library's slots.

`sample` and `verify` read nothing on the host, so one recording of each serves every mix of requests. The
rows that pad a graph's batch name a slot that holds no request, and so are idle.
"""

from typing import Any

import torch
from tokenspeed.runtime.sampling.backends.base import SamplingBackend, SpeculativeSamplingPools
from tokenspeed.runtime.utils import get_colorful_logger
from torch import Tensor

from sampling_core import DraftProbs, SlotSampler, StepResult, __version__

from .._switch import chosen_backend, refuse, require_features
from ._nans import NanWatch
from ._params import seed_of, translate

logger = get_colorful_logger(__name__)


class CoreSamplingBackend(SamplingBackend):  # type: ignore[misc]
    _HAS_POOL_STATE = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.core = core = _open_sampler(config)
        self.supports_tree_verify = "trees" in core.capabilities.features
        width, integers = config.max_draft_tokens_per_req, {"dtype": torch.int32, "device": core.device}
        self._ones = torch.ones(config.max_bs, **integers)
        self._offsets = torch.arange(config.max_bs + 1, **integers) * width
        self._chain_depths = torch.arange(width, **integers)
        # Every path starts at its root, even that of an idle row, and -1 stands past its end.
        self._least_path = -self._chain_depths.sign()
        self._nans = NanWatch(core.device) if config.enable_nan_detection else None
        self._pools = None
        if config.enable_speculative_sampling:
            slots = config.max_req_pool_size + 1
            self._pools = SpeculativeSamplingPools(
                temperature=torch.ones(slots, dtype=torch.float32, device=core.device),
                top_k=torch.ones(slots, **integers),
                seed=torch.zeros(slots, dtype=torch.int64, device=core.device),
            )

    def speculative_sampling_pools(self) -> Any:
        """TokenSpeed's drafter draws with these, by its own kernel."""
        return self._pools or super().speculative_sampling_pools()

    def sample(self, logits_output: Any, sampling_info: Any) -> tuple[Tensor, Tensor]:
        logits, mask = logits_output.next_token_logits, sampling_info.vocab_mask
        count = logits.shape[0]
        rows, tokens = sampling_info.req_pool_indices[:count], self._predict_buf[:count]
        result = self.core.step(logits, rows, self._cache_lengths(sampling_info, rows), mask, tokens)
        self.maybe_broadcast(tokens)
        self._watch(result)
        if self.config.enable_output_logprobs:
            logits_output.next_token_logprobs = self.core.score(logits, tokens, bitmask=mask).logprobs
        return tokens, self._ones[:count]

    def verify(
        self, logits_output: Any, sampling_info: Any, candidates: Tensor, *, tree: Any
    ) -> tuple[Tensor, Tensor]:
        count, width = candidates.shape
        if width == 1:  # This is how TokenSpeed decodes without drafts.
            return self.sample(logits_output, sampling_info)
        logits, mask = logits_output.next_token_logits, sampling_info.vocab_mask
        rows, offsets = sampling_info.req_pool_indices[:count], self._offsets[: count + 1]
        depths = self._chain_depths if tree is None else tree.depths
        probs = sampling_info.draft_probs
        result = self.core.verify_packed(
            logits,
            rows,
            candidates.reshape(-1),
            offsets,
            width,
            parents=None if tree is None else tree.parents.reshape(-1),
            bitmask=mask,
            positions=(self._cache_lengths(sampling_info, rows)[:, None] + depths).view(-1),
            # TokenSpeed fills the row of a draft that was not sampled with a value above 1. That follows 8.1.
            draft_probs=None if probs is None else DraftProbs(probs, by_slot=True),
        )
        assert result.lengths is not None and result.reached is not None
        # TokenSpeed must have a token from every row, so an empty or an idle one gives token 0, as in a step.
        tokens = self._predict_buf[: count * width].copy_(result.tokens.view(-1).clamp_min_(0))
        lengths = torch.clamp(result.lengths, min=1, out=self._accept_length_buf[:count])
        if tree is not None:
            nodes = result.reached - offsets[:-1, None]
            torch.maximum(nodes, self._least_path, out=self.accepted_path(count, width))
        self.broadcast_verify_outputs()
        self._watch(result)
        if self.config.enable_output_logprobs:
            logits_output.next_token_logprobs = self._logprobs_along(
                result.reached.view(-1), tokens, logits, mask
            )
        return tokens, lengths

    def _reset_slot(self, pool_idx: int, sp: Any) -> None:
        seed = seed_of(sp)
        self.core.admit(pool_idx, translate(sp), seed=seed)
        if self._pools is not None:
            self._pools.temperature[pool_idx].fill_(sp.temperature)
            self._pools.top_k[pool_idx].fill_(sp.top_k)
            self._pools.seed[pool_idx].fill_((seed + 2**63) % 2**64 - 2**63)

    def _prepare_step_hook(self, num_tokens_per_req: int, bs: int, request_pool_indices: Any) -> None:
        self.core.prepare_step()
        if self._nans is not None:
            self._nans.report()

    def _cache_lengths(self, sampling_info: Any, rows: Tensor) -> Tensor:
        """While a request decodes, its cache length is the position of 4.4."""
        lengths: Tensor = self._offsets_pool_for_kernels(sampling_info)
        return lengths.index_select(0, rows)

    def _watch(self, result: StepResult[Tensor]) -> None:
        if self._nans is not None:
            self._nans.count(result.status)

    def _logprobs_along(self, reached: Tensor, tokens: Tensor, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Each emitted token's logprob in the row that it was drawn from. Other places hold any value."""
        by_row = tokens.new_zeros(len(tokens) + 1)  # The places that reached no row name the last entry.
        by_row[reached] = tokens
        logprobs: Tensor = self.core.score(logits, by_row[:-1], bitmask=mask).logprobs
        return logprobs[reached]


def _open_sampler(config: Any) -> SlotSampler:
    if config.enable_output_logprobs and config.logprob_order != "torch":
        refuse(f"--logprob-order {config.logprob_order}, which asks for the rounding of a trainer's own sums")
    core = SlotSampler(
        chosen_backend() or "auto",
        vocab_size=config.vocab_size,
        max_requests=config.max_req_pool_size + 1,
        device=config.device,
        conventions="tokenspeed",
        max_logprobs=0,
    )
    needed = dict.fromkeys(["device_rows", "positions"], True) | {
        "verify_packed": config.max_draft_tokens_per_req > 1,
        "draft_probs": config.enable_speculative_sampling,
        "score": config.enable_output_logprobs,
    }
    require_features("TokenSpeed", core.backend_name, core.capabilities.features, needed)
    logger.info(
        "Sampling through sampling-core %s, with the backend %s on %s.",
        *(__version__, core.backend_name, core.device_info.name),
    )
    return core
