"""What SGLang calls in place of its sampler, once it has applied its own penalties and bans."""

import copy
import logging
from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from torch import Tensor

from sampling_core import SlotSampler, __version__

from .._switch import refuse, require_features
from . import _logprobs

logger = logging.getLogger("sglang.sampling_core")


class CoreSampler(stock.Sampler):  # type: ignore[misc]
    def __init__(self, backend: str) -> None:
        super().__init__()
        if self.rl_on_policy_target is not None:
            refuse("--rl-on-policy-target, which asks for the rounding of a trainer's own logprobs")
        self._backend = backend
        self._core: SlotSampler | None = None
        self._has_handed_over = False

    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[Any],
        positions: Tensor,
        *,
        logprob_logits: Tensor | None = None,
    ) -> Tensor:
        logits, info = logits_output.next_token_logits, sampling_info
        core, seeds, temperatures = (
            self._core or self._open(logits),
            info.sampling_seeds,
            info.temperatures[:, 0],
        )
        if seeds is None:
            # SGLang gives the generators of all its ranks one seed, so they draw the same ones here.
            seeds = torch.randint(-(2**63), 2**63 - 1, temperatures.shape, device=logits.device)
        tokens: Tensor = core.draw(
            logits, seeds, positions, temperatures, info.top_ks, info.top_ps, info.min_ps
        ).tokens
        if info.sampling_mask_batch_indices is not None:
            self._hand_over_masked_rows(tokens, logits_output, info, positions)
        if return_logprob:
            scored = logits if logprob_logits is None else logprob_logits
            temperature = 1.0 if stock.SGLANG_RETURN_ORIGINAL_LOGPROB else temperatures
            result = _logprobs.for_sglang(
                core, scored, temperature, tokens, top_logprobs_nums, token_ids_logprobs
            )
            result.write_output_to(logits_output)
        self._sync_token_ids_across_tp(tokens, info)
        return tokens

    def _open(self, logits: Tensor) -> SlotSampler:
        """SGLang builds its sampler before its model, so the first logits give the size and the device."""
        core = SlotSampler(
            self._backend,
            vocab_size=logits.shape[1],
            max_requests=1,
            device=logits.device,
            conventions="transformers",  # As in SGLang, min-p comes after top-p.
            max_logprobs=0,
        )
        require_features(
            "SGLang", core.backend_name, core.capabilities.features, {"draw": True, "score": True}
        )
        # SGLang's start-up request asks for no logprobs, and a later one must not wait for the compiler.
        core.score(logits, torch.zeros(len(logits), dtype=torch.int64, device=logits.device))
        logger.info(
            "Sampling through sampling-core %s, with the backend %s on %s.",
            *(__version__, core.backend_name, core.device_info.name),
        )
        self._core = core
        return core

    def _hand_over_masked_rows(
        self, tokens: Tensor, logits_output: Any, info: Any, positions: Tensor
    ) -> None:
        """A sampling mask must be the set that its token came from, and `draw` does not give its own."""
        if not self._has_handed_over:
            self._has_handed_over = True
            logger.warning("sampling-core leaves requests with return_sampling_mask to SGLang's own sampler.")
        output, rows = copy.copy(logits_output), info.sampling_mask_batch_indices
        output.next_token_logits = output.next_token_logits.clone()  # SGLang's sampler overwrites them.
        tokens[rows] = super().forward(output, info, False, [], [], positions)[rows].long()
        logits_output.sampling_mask_output = output.sampling_mask_output
