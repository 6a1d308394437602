"""What SGLang calls in place of its sampler, once it has applied its own penalties and bans."""

import copy
import logging
from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from torch import Tensor

from sampling_core import SlotSampler, __version__

from .._switch import refuse, require_features
from .._wrapping import run_after_if_loaded
from . import _logprobs

logger = logging.getLogger("sglang.sampling_core")

_RUNNER_MODULE = "sglang.srt.model_executor.model_runner"


class CoreSampler(stock.Sampler):  # type: ignore[misc]
    def __init__(self, backend: str) -> None:
        super().__init__()
        if self.rl_on_policy_target is not None:
            refuse("--rl-on-policy-target, which asks for the rounding of a trainer's own logprobs")
        self._backend = backend
        self._core: SlotSampler | None = None
        self._width = 0
        self._has_handed_over = False
        # A model runner builds its sampler first, and the pipeline around it once the model is loaded.
        run_after_if_loaded(_RUNNER_MODULE, "ModelRunner", "init_sampling_pipeline", _warm_up)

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
        core, seeds, temperatures = self.open_for(logits), info.sampling_seeds, info.temperatures[:, 0]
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

    def open_for(self, logits: Tensor) -> SlotSampler:
        """SGLang builds its sampler before its model, so only logits give the size and the device."""
        if self._core is not None:
            if logits.shape[1] == self._width:
                return self._core
            self._core.close()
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
        # The logits may have no rows, which would compile nothing.
        row, zero = logits.new_zeros(1, logits.shape[1]), logits.new_zeros(1, dtype=torch.int64)
        core.warm_up(lambda: (core.draw(row, zero, zero), core.score(row, zero)))
        logger.info(
            "Sampling through sampling-core %s, with the backend %s on %s.",
            *(__version__, core.backend_name, core.device_info.name),
        )
        self._core, self._width = core, logits.shape[1]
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


def _warm_up(runner: Any) -> None:
    """SGLang gives a sampler only float32 logits. Its own start-up request is optional, and comes later."""
    samples = runner.is_generation and runner.pp_group.is_last_rank and not runner.is_draft_worker
    if samples and isinstance(runner.sampler, CoreSampler):
        width = runner.model_config.vocab_size
        runner.sampler.open_for(torch.empty(0, width, dtype=torch.float32, device=runner.device))
