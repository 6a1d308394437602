"""The kernel launches of each call on one chip. `_mesh_launch.py` has those that differ on a mesh."""

import math
import struct
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

from sampling_core.backend import (
    BackendConfig,
    Drafts,
    Exchanges,
    RowParams,
    RowSelection,
    ScoreResult,
    StepResult,
    phase,
)

from ._chips import Chips, Kernel, Tensor, TensorSpec
from ._declarations import words_of
from ._layout import MOST_PARTS, PENALTY_CHUNKS, TILE, Arguments, ScanMode, TokenScope, Update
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

# The two halves of the weighing's work.
HASHES = ScanMode.HASHES
WEIGHTS = ScanMode.WEIGHTS | ScanMode.RAW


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

    def adjust(self, batch: Arguments, draw: Draw) -> Tensor:
        """Each shard's adjusted logits."""
        width = self._geometry.shard_width
        adjusted = self._reserve.empty(TensorSpec((1, 1, batch.rows, width), "float32", True), is_result=True)
        arguments = self._with_inputs(batch, draw, TokenScope.OWN_SHARD)._replace(
            adjusted=self._views.tiles(adjusted),
            blocks=math.ceil(width / (TILE * PENALTY_CHUNKS)),
        )
        self._launch(PENALTIES, arguments)
        return adjusted

    def draw(self, batch: Arguments, draw: Draw, result: StepResult[Tensor], exchanges: Exchanges) -> None:
        if batch.rows:
            self._launch(FINISH, self._with_outputs(self._summarise(batch, draw), result))

    def verify(
        self,
        batch: Arguments,
        draw: Draw,
        drafts: Drafts,
        positions: Tensor,
        result: StepResult[Tensor],
        exchanges: Exchanges,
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
                self.draw(at_place, draw._replace(logits=logits, bitmask=bitmask), result, exchanges)

    def write_kept(self, batch: Arguments, draw: Draw, kept: Tensor, exchanges: Exchanges) -> None:
        if batch.rows:
            self._launch(KEEP, self._summarise(batch, draw)._replace(kept=self._chips.buffer(kept)))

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
        for some in self._borrowing_slots(self._with_outputs(batch, result), temperature):
            self._score_rows(some, draw)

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
        for some in self._borrowing_slots(self._with_outputs(batch, result), temperature):
            self._launch(FINISH, self._summarise(some, draw))

    def _score_rows(self, batch: Arguments, draw: Draw) -> None:
        self._launch(SCORE, self._summarise(batch, draw))

    def _borrowing_slots(self, batch: Arguments, temperature: float | Tensor) -> Iterator[Arguments]:
        """Rows without requests borrow slots, so as many go at a time as there are of those."""
        batch = batch._replace(table_page=1, header_offset=self._geometry.second_header_offset)
        if isinstance(temperature, float):
            batch = batch._replace(temperature=struct.unpack("I", struct.pack("f", temperature))[0])
        else:
            batch = batch._replace(temperatures=self._views.buffer(temperature))
        for first in range(0, batch.rows, self._config.max_requests):
            some = batch._replace(first_row=first, rows=min(batch.rows, first + self._config.max_requests))
            self._launch(UPDATE, some._replace(update=Update.BORROW_SLOTS))
            yield some

    def _summarise(
        self,
        batch: Arguments,
        draw: Draw,
        scope: TokenScope = TokenScope.VOCABULARY,
        weighed_modes: ScanMode = HASHES | WEIGHTS,
    ) -> Arguments:
        """Launches the scan, the shortlist and the weighing. Returns the arguments for the kernel after them.

        The launches depend on the sizes alone and not on the requests, so that one trace serves any requests.
        """
        arguments = self._scan(batch, draw, scope)
        self._launch(SHORTLIST, arguments)
        self._weigh(arguments, draw, weighed_modes)
        return arguments

    def _scan(self, batch: Arguments, draw: Draw, scope: TokenScope) -> Arguments:
        geometry = self._geometry
        blocks = geometry.shard_blocks if scope == TokenScope.OWN_SHARD else geometry.vocabulary_blocks
        cores_per_row = self._chips.cores // (batch.rows - batch.first_row)
        arguments = self._with_inputs(batch, draw, scope)._replace(
            blocks=blocks.total,
            block_chunks=blocks.chunks,
            record_bytes=blocks.record_bytes,
            parts=max(1, min(MOST_PARTS, cores_per_row, blocks.total)),
        )
        self._launch_with_jobs(SCAN, arguments, draw.logits)
        if draw.raw is not None:
            self._launch_with_jobs(SCAN, arguments._replace(raw_only=True), draw.raw)
        return arguments

    def _weigh(self, arguments: Arguments, draw: Draw, modes: int) -> None:
        apart = 0 if draw.raw is None else modes & ScanMode.RAW
        self._launch_with_jobs(WEIGH, arguments._replace(weighed_modes=modes ^ apart), draw.logits)
        if apart:
            self._launch_with_jobs(WEIGH, arguments._replace(weighed_modes=apart, raw_only=True), draw.raw)

    def _launch_with_jobs(self, kernel: Kernel, arguments: Arguments, logits: View) -> None:
        self._launch(kernel._replace(logit_dtype=self._views.dtype(logits)), arguments)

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
