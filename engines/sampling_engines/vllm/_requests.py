"""Admits each request to the library or to vLLM's own sampler, and knows what a batch of them needs."""

import dataclasses
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler

from sampling_core import SamplingError, SamplingParams, SlotSampler

from ._extra_args import asks_for_stages
from ._log import logger
from ._params import context_of, translate, what_only_stock_does, with_signed_seed, without_oversized_lists

# What a request needs beyond a plain step. These are plain integers, since an enum's operators are slow.
HANDED_OVER = 1
LOGPROBS = 2
NAMED_IDS = 4
MAY_BE_EMPTY = 8

# Bias, penalties and bad words come first among vLLM's processors.
_BUILT_IN_PROCESSORS = 3
_PARAMETER = re.compile("|".join(field.name for field in dataclasses.fields(SamplingParams)))
_WITHOUT_STAGES = ", and so leaves the DRY or n-gram ban in its extra_args to vLLM's logits processors"


class Requests:
    """One entry for each of vLLM's slots. vLLM never says that a request has ended; it reuses the slot."""

    def __init__(self, core: SlotSampler, stock: Any, speculates: bool) -> None:
        self._core, self._stock, self._speculates = core, stock, speculates
        self._custom_processors = stock.logits_processors[_BUILT_IN_PROCESSORS:]
        self._watermarks = isinstance(stock, GPUWatermarkSampler)
        self._joining: list[tuple[int, Any]] = []
        self._logged: set[str] = set()
        self._slots_with_needs: set[int] = set()
        self._token_rows = stock.req_states.all_token_ids.gpu.unbind()
        slots = stock.req_states.max_num_reqs
        self.needs = np.zeros(slots, np.uint8)
        self.top_lengths = np.zeros(slots, np.int64)
        self.named_ids = np.full((slots, MAX_LOGPROB_TOKEN_IDS), -1, np.int64)
        """Each request's `logprob_token_ids`, and then -1."""

    def needs_of(self, slots: NDArray[np.intp]) -> int:
        return int(np.bitwise_or.reduce(self.needs[slots])) if self._slots_with_needs else 0

    def add(self, slot: int, params: Any) -> None:
        self._joining.append((slot, with_signed_seed(params)))

    def admit_added(self, starting_up: bool, is_warm: bool) -> None:
        """vLLM has written the new requests' tokens into its table by now, and they are counted from there.

        While it starts up, its own sampler gets every request as well. The library gets none of those before
        its warm-up, which could not append to a history once there was a request.
        """
        stock, any_for_stock = self._stock, False
        for slot, params in self._joining:
            acting = [each for each in self._custom_processors if each.add_request(slot, params)]
            reason = (
                (f"the logits processor {type(acting[0]).__name__}" if acting else None)
                or what_only_stock_does(params, stock.logprobs_mode, self._speculates, self._watermarks)
                or ("the warm-up" if starting_up and not is_warm else self._admit(slot, params))
            )
            if reason or starting_up:
                self._admit_to_stock(slot, params, bool(acting))
                any_for_stock = True
            if reason:
                self._note(slot, HANDED_OVER)
            if reason and not starting_up:
                self._log_once(reason + _WITHOUT_STAGES if asks_for_stages(params) else reason)
        self._joining.clear()
        self._core.prepare_step()
        if any_for_stock:
            stock.apply_staged_writes()
            return
        for processor in self._custom_processors:
            processor.apply_staged_writes()
        if self._speculates:  # The drafters read these on the device.
            stock.sampling_states.temperature.copy_to_uva()
            stock.sampling_states.seeds.copy_to_uva()
            if self._watermarks:
                stock.watermarking.copy_to_uva()

    def forget_trials(self) -> None:
        """vLLM's trial requests ask for everything, and a backend may go on providing for that."""
        plain = SamplingParams()
        for slot in sorted(self._slots_with_needs):
            self._core.admit(slot, plain)
            self._note(slot, 0)
        self._core.prepare_step()

    def _admit(self, slot: int, params: Any) -> str | None:
        """Returns the library's reason if it refuses the request."""
        table, states = self._stock.req_states, self._stock.sampling_states
        # This writes only on the host. It also chooses a seed if there is none, the same on every rank.
        states.add_request(slot, params)
        seed = states.seeds.np.item(slot) % 2**64
        tokens = self._token_rows[slot]
        prompt_length, length = table.prompt_len.np.item(slot), table.prefill_len.np.item(slot)
        try:
            context = context_of(params, prompt_length, table.max_model_len) if params.extra_args else 0
            ours = translate(params, context)
            output = tokens[prompt_length:length] if length > prompt_length else ()
            self._core.admit(slot, ours, tokens[:prompt_length], output, seed=seed)
        except SamplingError as error:
            # A message quotes the request's values, so the log gets only the parameter that it names.
            name = next(iter(_PARAMETER.findall(str(error))), "parameters")
            logger.debug("sampling-core refused a request: %s", error)
            if name == "thinking_token_budget":
                return "thinking_token_budget, which the backend or the server's markers do not allow"
            return f"a value of {name} that is past its limits"
        if self._watermarks:
            self._stock.watermarking.np[slot] = False
        has_bans = ours.allowed_token_ids or ours.bad_words or ours.min_tokens or ours.logit_bias
        needs = MAY_BE_EMPTY if has_bans or ours.no_repeat_ngram_size else 0
        needs |= 0 if ours.logprobs is None else LOGPROBS
        self._note(slot, needs, ours.logprobs or 0, params.logprob_token_ids)
        return None

    def _note(self, slot: int, needs: int, top_length: int = 0, named_ids: list[int] | None = None) -> None:
        if slot in self._slots_with_needs:
            self._slots_with_needs.remove(slot)
            self.named_ids[slot] = -1
        if needs:
            self._slots_with_needs.add(slot)
        if named_ids:
            self.named_ids[slot, : len(named_ids)] = named_ids
        self.needs[slot] = needs | (NAMED_IDS if named_ids else 0)
        self.top_lengths[slot] = top_length

    def _admit_to_stock(self, slot: int, params: Any, has_custom_processor: bool) -> None:
        params, left_out = without_oversized_lists(params)
        if left_out:
            logger.error("A request is sampled without its %s: vLLM has no room.", " and ".join(left_out))
        stock, processors = self._stock, self._stock.logits_processors
        # The custom processors have seen the request already, and must not see it twice.
        stock.logits_processors = processors[:_BUILT_IN_PROCESSORS]
        stock.add_request(slot, params)
        stock.logits_processors = processors
        if has_custom_processor:
            stock.needs_logits_processing[slot] = stock.may_mask_logits[slot] = True

    def _log_once(self, reason: str) -> None:
        if reason not in self._logged:
            self._logged.add(reason)
            logger.warning("sampling-core hands a request to vLLM's own sampler because of %s.", reason)
