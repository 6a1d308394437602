"""Launches each call's kernels on one shard, with the exchanges of docs/shards.md between them."""

import math
from collections.abc import Hashable

import torch
import triton

from sampling_core.backend import BackendConfig, Exchanges, ScoreResult, Shard, StepResult, phase

from ._compile import Arguments
from ._draw import Draw, arguments_of
from ._kernels import layout as row_layout
from ._kernels.arguments import CutRound, Messages, Stages
from ._kernels.shards import layout
from ._kernels.shards.cut import cut
from ._kernels.shards.decide import decide
from ._kernels.shards.keep import keep_own
from ._kernels.shards.offer import offer
from ._kernels.shards.score import decide_scored, offer_scored, settle_scored
from ._kernels.shards.settle import settle
from ._launch import Launcher, NewResult
from ._state import State

Tensor = torch.Tensor

# Groups of up to this many ranks run the same binaries.
_LEAST_RANKS = 8


class ShardLauncher(Launcher):
    """A `Draw` without `tokens` is of whole rows, and is launched as on one GPU."""

    def __init__(self, config: BackendConfig, state: State, nvidia_arch: int | None, shard: Shard) -> None:
        super().__init__(config, state, nvidia_arch)
        self._shard, chunk = shard, row_layout.CHUNK.value
        # A shard that is all padding scans the row's last block, in which it has no column.
        last_chunk = (config.vocab_size - 1) // chunk * chunk
        self.tokens = shard.tokens or range(last_chunk, last_chunk)
        first, last, block = self.tokens.start, self.tokens.stop - 1, row_layout.BLOCK_CHUNKS.value * chunk
        self._own_blocks = max(first, last) // block - first // block + 1
        self._ranks = max(triton.next_power_of_2(shard.count), _LEAST_RANKS)
        self._offer, self._settle = self._forms_of(offer), self._forms_of(settle)
        self._cut, self._decide = self._row_kernel(cut), self._row_kernel(decide)
        self._keep_own, self._offer_scored, self._settle_scored, self._decide_scored = (
            self._row_kernel(each, overlaps=False)
            for each in (keep_own, offer_scored, settle_scored, decide_scored)
        )

    def draw(self, draw: Draw, shape: tuple[int, ...], new_result: NewResult) -> StepResult[Tensor]:
        if draw.tokens is None or not math.prod(shape):
            return super().draw(draw, shape, new_result)
        with self._on_device as stream:
            variant, common, messages = self._exchange(draw, shape, stream)
            result = new_result()
            outputs = self._groups.outputs(result, draw.commit)
            with phase("finish"):
                arguments = outputs, messages, *common, self._config.processed_logprobs, self._ranks
                self._decide.launch(variant, (math.prod(shape), 1, 1), stream, arguments)
        return result

    def write_kept(self, draw: Draw, kept: Tensor) -> None:
        """Only this shard's bits are certain to be set."""
        if row_count := len(kept):
            with self._on_device as stream:
                variant, common, messages = self._exchange(draw, (row_count,), stream)
                self._keep_own.launch(
                    variant, (row_count, 1, 1), stream, (self._groups.bitmask(kept), messages, *common)
                )

    def score(
        self,
        logits: Tensor,
        tokens: Tensor,
        temperature: float | Tensor,
        bitmask: Tensor | None,
        result: ScoreResult[Tensor],
    ) -> None:
        if not (row_count := logits.shape[0]):
            return
        variant, common = self._score_arguments(logits, self.tokens, tokens, temperature, bitmask)
        grid, token_count = (row_count, 1, 1), math.prod(tokens.shape[1:])
        top_start, sums_size = layout.OFFERED.value + token_count, layout.COUNTS_BEFORE.value + token_count
        messages = self._new_messages(row_count, top_start, result.top_ids.shape[1], sums_size)
        with self._on_device as stream:
            self._scan_scored.launch(
                variant, (row_count, self._own_blocks, 1), stream, (*common, self._overlaps)
            )
            self._offer_scored.launch(variant, grid, stream, (messages, *common))
            messages = messages._replace(offers=self._shard.gather(messages.offers))
            self._settle_scored.launch(variant, grid, stream, (messages, *common, self._ranks))
            messages = messages._replace(sums=self._shard.gather(messages.sums))
            self._decide_scored.launch(
                variant, grid, stream, (self._groups.scores(result), messages, *common, self._ranks)
            )

    def _exchange(
        self, draw: Draw, shape: tuple[int, ...], stream: int
    ) -> tuple[Hashable, Arguments, Messages]:
        """All of a call but its last kernel. It changes no slot, so a rank may be lost at any point of it."""
        programs, exchanges, processed = math.prod(shape), draw.exchanges, self._config.processed_logprobs
        variant, common, optional = arguments_of(
            draw, shape[0], math.prod(shape[1:]), self._groups, self._state, self._overlaps
        )
        to_scan, common, grid = common + optional, (*common, draw.trees), (programs, 1, 1)
        messages = self._new_messages(programs, layout.OFFER_TOP.value, exchanges.top, layout.SUMS_SIZE.value)
        to_offer = messages, *common, processed, self._config.min_tokens_yields

        def to_settle(chooses: bool, adds_up: bool) -> Arguments:
            return messages, Stages(int(chooses), int(adds_up)), *common, processed, self._ranks

        def to_cut(number: int, by_weight: bool, received: Tensor, sent: Tensor) -> Arguments:
            return messages, CutRound(number, int(by_weight), received, sent), *common, self._ranks

        def find_cut(by_weight: bool) -> None:
            received = sent = messages.notes.new_empty((programs, layout.BINS.value))
            for number in range(Exchanges.cut_rounds + 1):
                if number:
                    received = self._shard.gather(sent)
                self._cut.launch(variant, grid, stream, to_cut(number, by_weight, received, sent))

        offerer, settler = self._form_for(self._offer, programs), self._form_for(self._settle, programs)
        if offerer.needs_compiling(variant):
            launches = [(offerer, to_offer), (self._scan, to_scan)]
            launches += [(each, to_settle(True, True)) for each in (settler, *self._settle)]
            launches += [(each, to_offer) for each in self._offer]
            if self._config.extra_exchanges:
                launches.append((self._cut, to_cut(0, False, messages.notes, messages.notes)))
            self._compile_ahead(variant, launches)
        with phase("scan"):
            self._scan.launch(variant, (programs, self._own_blocks, 1), stream, to_scan)
        offerer.launch(variant, grid, stream, to_offer)
        messages = messages._replace(offers=self._shard.gather(messages.offers))
        if exchanges.top_k_cut:
            settler.launch(variant, grid, stream, to_settle(chooses=True, adds_up=False))
            find_cut(by_weight=False)
        settler.launch(variant, grid, stream, to_settle(not exchanges.top_k_cut, exchanges.sums))
        if exchanges.sums:
            messages = messages._replace(sums=self._shard.gather(messages.sums))
        if exchanges.top_p_cut:
            find_cut(by_weight=True)
        return variant, common, messages

    def _new_messages(self, programs: int, top_start: int, top: int, sums_size: int) -> Messages:
        shard = self._shard
        width = min(shard.width, shard.vocab_size)
        offer_size = top_start + min(top, width)
        offers, sums, notes = (
            torch.empty((programs, size), dtype=torch.int64, device=self._device)
            for size in (offer_size, sums_size, layout.NOTE_SIZE.value)
        )
        return Messages(offers, offer_size, top_start, sums, sums_size, notes, shard.rank, shard.count, width)
