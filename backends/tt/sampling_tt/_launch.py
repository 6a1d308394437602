"""The kernel launches that make up each call of the backend."""

import math
import struct
from dataclasses import fields
from typing import Any, NamedTuple

from sampling_core.backend import (
    BackendConfig,
    Drafts,
    RowParams,
    RowSelection,
    ScoreResult,
    StepResult,
    phase,
)

from ._chips import Chips, Kernel, Tensor, TensorSpec
from ._declarations import words_of
from ._exchange import Exchange
from ._layout import CANDIDATE_WORDS, MOST_PARTS, PENALTY_CHUNKS, TILE, Arguments, TokenScope, Update
from ._reserve import Reserve
from ._state import State
from ._views import Position, View, Views, tensor_of

SCAN = Kernel("scan", workspace_bytes=34 * 1024)
SHORTLIST = Kernel("shortlist", workspace_bytes=72 * 1024)
WEIGH = Kernel("weigh", workspace_bytes=44 * 1024)
FINISH = Kernel("finish", workspace_bytes=120 * 1024)
KEEP = Kernel("keep", workspace_bytes=120 * 1024)
SCORE = Kernel("score", workspace_bytes=120 * 1024)
PENALTIES = Kernel("penalties", workspace_bytes=28 * 1024)
UPDATE = Kernel("update", workspace_bytes=66 * 1024)


class Draw(NamedTuple):
    """What to draw from, and how."""

    logits: View
    adjust: bool
    """Whether section 2 is still to be applied."""
    force: bool = False
    """Whether 2.10 is."""
    commit: bool = False
    """Whether to append the token that is drawn."""
    bitmask: View = None
    raw: View = None
    """Only without `adjust`: otherwise `logits` are the raw ones."""


class Launcher:
    """A *batch* is the `Arguments` that say which rows a call has. Each launch adds its own to them."""

    def __init__(self, chips: Chips, config: BackendConfig, state: State, reserve: Reserve) -> None:
        self._chips, self._config, self._reserve, self._views = chips, config, reserve, Views(chips)
        self._slots, self._geometry, self._common = state.slots, state.geometry, state.arguments()

    def store_patches(self, count: int) -> None:
        self._launch(UPDATE, self._common._replace(update=Update.STORE_PATCHES, rows=count))

    def apply_settings(self) -> None:
        """Works out the bans, repeats and forced token that are due in each slot whose settings are new."""
        slots = self._config.max_requests
        self._launch(UPDATE, self._common._replace(update=Update.APPLY_SETTINGS, rows=slots))

    def select(self, rows: int, selection: RowSelection) -> Arguments:
        """The batch of a call with this many rows. If their slots are a tensor, a kernel looks them up."""
        batch = self._common._replace(rows=rows)
        if selection.slots is not None:
            batch = batch._replace(table_page=1)
            self._launch(
                UPDATE,
                batch._replace(
                    update=Update.SELECT_ROWS,
                    rows=min(rows, self._config.max_rows),
                    given_rows=self._views.buffer(selection.slots),
                    given_row_count=self._views.shape(selection.slots)[-1],
                ),
            )
        return batch._replace(noise_positions=self._views.numbers(selection.positions))

    def append(self, batch: Arguments, tokens: Tensor, count: int | None, status: Tensor, undo: bool) -> None:
        """`tokens` is `[rows, count]`, or `[rows]` if `count` is None."""
        arguments = batch._replace(
            update=Update.TAKE_BACK if undo else Update.APPEND,
            appended=self._views.numbers(tokens, has_page_per_row=count is not None),
            appended_count=1 if count is None else count,
            status=self._views.buffer(status),
        )
        self._launch(UPDATE, arguments)

    def adjust(self, batch: Arguments, draw: Draw, is_result: bool) -> Tensor:
        """Each shard's adjusted logits. Those that are not the call's result keep NaNs, and lack 2.10."""
        width = self._geometry.shard_width
        adjusted = self._reserve.empty(TensorSpec((1, 1, batch.rows, width), "float32", True), is_result)
        arguments = self._with_inputs(batch, draw, TokenScope.OWN_SHARD)._replace(
            adjusted=self._views.tiles(adjusted),
            keep_nans=not is_result,
            force=is_result,
            blocks=math.ceil(width / (TILE * PENALTY_CHUNKS)),
        )
        self._launch(PENALTIES, arguments)
        return adjusted

    def draw(self, batch: Arguments, draw: Draw, result: StepResult[Tensor], exchange: Exchange) -> None:
        """The summaries, and then the finish. On a mesh, the chips exchange logits or candidates too."""
        if not batch.rows:
            return
        in_shards = self._chips.shards > 1 and exchange < Exchange.ADJUSTED_LOGITS
        if not in_shards:
            draw = self._whole_rows(batch, draw, exchange)
        arguments = self._summarise(batch, draw, TokenScope.OWN_SHARD if in_shards else TokenScope.VOCABULARY)
        if in_shards:
            # Arguments hold only addresses, so these tensors must stay referenced until the last launch.
            own = self._reserve.empty(TensorSpec((batch.rows, CANDIDATE_WORDS), "uint32", False))
            arguments = arguments._replace(own_candidates=self._chips.buffer(own))
            for _ in range(2 if exchange == Exchange.CANDIDATES_TWICE else 1):
                self._launch(FINISH, arguments)
                candidates = self._gather(own, 0)
                arguments = arguments._replace(all_candidates=self._chips.buffer(candidates))
            arguments = arguments._replace(scope=TokenScope.CANDIDATES)
        self._launch(FINISH, self._with_outputs(arguments, result))

    def verify(
        self,
        batch: Arguments,
        draw: Draw,
        drafts: Drafts,
        positions: Tensor,
        result: StepResult[Tensor],
        exchange: Exchange,
    ) -> None:
        """A step for each position, which passes over the requests whose run has ended."""
        views, is_packed = self._views, drafts.offsets is not None
        run_rows = self._reserve.empty(TensorSpec((batch.rows,), "uint32", False))
        batch = self._with_outputs(batch, result)._replace(
            positions=drafts.max_length,
            run_rows=views.buffer(run_rows),
            drafts=views.buffer(drafts.tokens),
            offsets=views.buffer(drafts.offsets),
            parents=views.buffer(drafts.parents),
            packed_rows=views.shape(draw.logits)[-2] if is_packed else 0,
        )
        for place in range(drafts.max_length):
            logits, bitmask, noise_positions = (
                Position(each, place, is_packed) for each in (draw.logits, draw.bitmask, positions)
            )
            at_place = batch._replace(position=place, noise_positions=views.numbers(noise_positions))
            self._launch(UPDATE, at_place._replace(update=Update.MOVE_RUNS))
            if is_packed and place >= batch.packed_rows:
                # No run is this long, so the finish only has to fill the result's places.
                self._launch(FINISH, at_place)
            else:
                self.draw(at_place, draw._replace(logits=logits, bitmask=bitmask), result, exchange)

    def write_kept(self, batch: Arguments, draw: Draw, kept: Tensor) -> None:
        if batch.rows:
            draw = self._whole_rows(batch, draw, Exchange.ADJUSTED_LOGITS)
            arguments = self._summarise(batch, draw, TokenScope.VOCABULARY)
            self._launch(KEEP, arguments._replace(kept=self._chips.buffer(kept)))

    def score(
        self, draw: Draw, tokens: Tensor, temperature: float | Tensor, result: ScoreResult[Tensor]
    ) -> None:
        views, (rows, *count) = self._views, self._views.shape(result.ranks)
        batch = self._common._replace(
            rows=rows,
            scores=True,
            scored=views.numbers(tokens, has_page_per_row=bool(count)),
            scored_count=math.prod(count),
            max_logprobs=views.shape(result.top_ids)[1],
        )
        self._launch_without_requests(SCORE, self._with_outputs(batch, result), draw, temperature)

    def draw_with(self, params: RowParams, draw: Draw, result: StepResult[Tensor]) -> None:
        views = self._views
        batch = self._common._replace(
            rows=views.shape(result.tokens)[-1],
            seeds=views.buffer(params.seeds),
            drawn_positions=views.buffer(params.positions),
            top_ks=views.buffer(params.top_k),
            top_ps=views.buffer(params.top_p),
            min_ps=views.buffer(params.min_p),
            min_p_after_top_p=self._config.conventions.min_p_after_top_p,
        )
        temperature = 1.0 if params.temperature is None else params.temperature
        self._launch_without_requests(FINISH, self._with_outputs(batch, result), draw, temperature)

    def _launch_without_requests(
        self, last_kernel: Kernel, batch: Arguments, draw: Draw, temperature: float | Tensor
    ) -> None:
        """The rows borrow slots, so as many go at a time as there are of those."""
        batch = batch._replace(table_page=1, header_offset=self._geometry.second_header_offset)
        if isinstance(temperature, float):
            batch = batch._replace(temperature=struct.unpack("I", struct.pack("f", temperature))[0])
        else:
            batch = batch._replace(temperatures=self._views.buffer(temperature))
        if batch.rows and self._chips.shards > 1:
            draw = draw._replace(logits=self._gather(draw.logits, -1))
        for first in range(0, batch.rows, self._config.max_requests):
            some = batch._replace(first_row=first, rows=min(batch.rows, first + self._config.max_requests))
            self._launch(UPDATE, some._replace(update=Update.BORROW_SLOTS))
            self._launch(last_kernel, self._summarise(some, draw, TokenScope.VOCABULARY))

    def _summarise(self, batch: Arguments, draw: Draw, scope: TokenScope) -> Arguments:
        """Launches the scan, the shortlist and the weighing. Returns the arguments for the kernel after them.

        The launches depend on the sizes alone and not on the requests, so that one trace serves any requests.
        """
        geometry = self._geometry
        blocks = geometry.shard_blocks if scope == TokenScope.OWN_SHARD else geometry.vocabulary_blocks
        cores_per_row = self._chips.cores // (batch.rows - batch.first_row)
        arguments = self._with_inputs(batch, draw, scope)._replace(
            blocks=blocks.total,
            block_chunks=blocks.chunks,
            record_bytes=blocks.record_bytes,
            parts=max(1, min(MOST_PARTS, cores_per_row, blocks.total)),
        )

        def launch_with_jobs(kernel: Kernel) -> None:
            self._launch(kernel._replace(logit_dtype=self._views.dtype(draw.logits)), arguments)
            if draw.raw is not None:
                self._launch(
                    kernel._replace(logit_dtype=self._views.dtype(draw.raw)),
                    arguments._replace(raw_only=True),
                )

        launch_with_jobs(SCAN)
        self._launch(SHORTLIST, arguments)
        launch_with_jobs(WEIGH)
        return arguments

    def _whole_rows(self, batch: Arguments, draw: Draw, exchange: Exchange) -> Draw:
        """The same draw, from the whole vocabulary's logits. On a mesh, every chip then makes it."""
        if self._chips.shards == 1:
            return draw
        adjusted, raw = draw.logits, draw.raw
        if draw.adjust:
            adjusted = self.adjust(batch, draw, is_result=False)
            raw = draw.logits if exchange == Exchange.ALL_LOGITS else None
        if isinstance(raw, Position):
            raw = raw._replace(tensor=self._gather(raw.tensor, -1))
        elif raw is not None:
            raw = self._gather(raw, -1)
        return Draw(self._gather(adjusted, -1), adjust=False, force=draw.force, commit=draw.commit, raw=raw)

    def _gather(self, tensor: Tensor, axis: int) -> Tensor:
        spec = self._chips.spec_of("a tensor", tensor)
        shape = list(spec.shape)
        shape[axis] *= self._chips.shards
        gathered = self._reserve.empty(spec._replace(shape=tuple(shape)))
        self._chips.gather(tensor, axis, gathered)
        return gathered

    def _with_inputs(self, batch: Arguments, draw: Draw, scope: TokenScope) -> Arguments:
        return batch._replace(
            scope=scope,
            adjust=draw.adjust,
            force=draw.force,
            commit=draw.commit,
            logits=self._views.tiles(draw.logits),
            raw=self._views.tiles(draw.raw),
            masked=tensor_of(draw.bitmask) is not None,
            grammar=self._views.words(draw.bitmask),
        )

    def _with_outputs(
        self, arguments: Arguments, result: StepResult[Tensor] | ScoreResult[Tensor]
    ) -> Arguments:
        buffers: dict[str, Any] = {
            each.name: self._views.buffer(getattr(result, each.name)) for each in fields(result)
        }
        return arguments._replace(**buffers)

    def _launch(self, kernel: Kernel, arguments: Arguments) -> None:
        if arguments.rows:
            with phase(kernel.name):
                self._chips.launch(kernel, list(words_of(arguments)), self._slots)
