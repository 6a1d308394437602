"""The state on the chips, and the launches that make up each call."""

import enum
import math
from typing import NamedTuple

import numpy as np
import torch

from sampling_core import BackendConfig, Settings, StepPlan, StepResult
from sampling_core.backend import phase

from . import _layout as layout
from ._chips import FINISH, PENALTIES, SCAN, SHORTLIST, UPDATE, Chips, Kernel, Layout, Tensor
from ._layout import NONE, Arguments, Buffer, Geometry, Stage, Tiles, Words
from ._upload import has_moving_bans, pack, scan_mode

_BLOCKS_PER_CORE = 16
_LEAST_HELPED_ROWS = 4


class Position(NamedTuple):
    """`tensor[:, place]` of a tensor with three axes. The kernels read it where it lies."""

    tensor: Tensor
    place: int


class Route(enum.IntEnum):
    """What travels between the chips of a mesh. Each serves all that the earlier ones do."""

    CANDIDATES = 0
    CANDIDATES_TWICE = 1
    ADJUSTED_LOGITS = 2
    ALL_LOGITS = 3


class Draw(NamedTuple):
    logits: Tensor
    adjust: bool
    commit: bool = False
    bitmask: Tensor = None
    raw: Tensor = None
    """Only without `adjust`: otherwise the logits are the raw ones."""


class Steps:
    def __init__(self, chips: Chips, config: BackendConfig, shard_width: int, owned: list[Tensor]) -> None:
        """`owned` takes the state as it is allocated, so that the caller can free it even if this fails."""
        self._chips, self._config = chips, config
        self._geometry = geometry = Geometry.of(config, shard_width)
        self._shards = [range(i * shard_width, (i + 1) * shard_width) for i in range(chips.shards)]
        self._entries: dict[int, int] = {}
        self._routes: dict[int, Route] = {}
        self.widest_route = Route.ADJUSTED_LOGITS if config.processed_logprobs else Route.ALL_LOGITS
        self.route = self.widest_route
        # Uploads write whatever a kernel reads, so the slots need no first value.
        self.owned = owned
        self.owned.append(chips.empty(Layout((config.max_requests, geometry.slot_size), "int32", False)))
        self._row_tables = np.full(
            (chips.shards, 1, layout.ROW_TABLE_HEADER + config.max_rows), NONE, np.uint32
        )
        self._row_tables[:, 0, 0] = range(chips.shards)
        self._row_entries = self._row_tables[:, 0, layout.ROW_TABLE_HEADER :]
        self.owned.append(chips.send(self._row_table_parts()))
        self._common = Arguments(
            vocab_size=config.vocab_size,
            shard_width=shard_width,
            shards=chips.shards,
            max_rows=config.max_rows,
            max_logprobs=config.max_logprobs,
            processed_logprobs=config.processed_logprobs,
            array_pitch=geometry.array_pitch,
            max_biased_ids=geometry.bias_room,
            summaries_offset=4 * geometry.summaries_start,
            summary_groups=geometry.summary_groups,
            shortlists_offset=4 * geometry.shortlists_start,
            state=chips.buffer(self.owned[0]),
            row_table=chips.buffer(self.owned[1]),
        )

    def upload(self, plan: StepPlan) -> None:
        if plan.settings:
            self._store_blocks(plan)
        for slot, settings in plan.settings.items():
            self._entries[slot] = slot << layout.SLOT_SHIFT | scan_mode(settings, self._config)
            self._routes[slot] = self._route_for(settings)
        entries = [self._entries.get(slot, NONE) for slot in plan.slots]
        self._row_entries[:] = NONE
        self._row_entries[:, : len(entries)] = entries
        self._chips.overwrite(self.owned[1], self._row_table_parts())
        # A batch without requests takes the route of a caller's trace, and so warms that up.
        self.route = max((self._routes[slot] for slot in plan.slots if slot >= 0), default=self.widest_route)
        if any(map(has_moving_bans, plan.settings.values())):
            self._launch(UPDATE, len(entries), self._common._replace(rows=len(entries)))

    def idle_row(self, row: int) -> None:
        """The route stays as it is until the next plan: it serves the rows that are left."""
        self._row_entries[:, row] = NONE
        self._chips.overwrite(self.owned[1], self._row_table_parts())

    def new_result(self, rows: int, out: Tensor, positions: int = 0) -> StepResult[Tensor]:
        def empty(dtype: str, *shape: int) -> Tensor:
            return self._chips.empty(Layout((rows, *shape), dtype, False))

        run = (positions,) if positions else ()
        return StepResult(
            tokens=empty("int32" if run else "uint32", *run) if out is None else out,
            status=empty("int32"),
            logprobs=empty("float32", *run),
            ranks=empty("int32", *run),
            top_ids=empty("int32", *run, self._config.max_logprobs),
            top_logprobs=empty("float32", *run, self._config.max_logprobs),
            lengths=empty("int32") if run else None,
        )

    def rows_of(self, logits: Tensor) -> int:
        if isinstance(logits, Position):
            return self._shape(logits.tensor)[0]
        return self._shape(logits)[-2]

    def adjust(self, logits: Tensor, bitmask: Tensor, keep_nans: bool = False) -> Tensor:
        logits, rows = self._readable(logits), self.rows_of(logits)
        width = self._geometry.shard_width
        adjusted = self._chips.empty(Layout((1, 1, rows, width), "float32", True))
        arguments = self._inputs(Draw(logits, True, bitmask=bitmask), Stage.SUMMARISE)
        arguments = arguments._replace(adjusted=self._tiles(adjusted), keep_nans=keep_nans)
        self._launch_over_tiles(PENALTIES, width, arguments)
        return adjusted

    def verify(self, logits: Tensor, drafts: Tensor, bitmask: Tensor, route: Route) -> StepResult[Tensor]:
        """A step for each position. The finish kernel passes over the rows whose run has ended."""
        logits = self._readable(logits)
        rows, positions, _ = self._shape(logits)
        result = self.new_result(rows, None, positions)
        for place in range(positions):
            mask = None if bitmask is None else Position(bitmask, place)
            self.draw(Draw(Position(logits, place), True, True, mask), result, route, Position(drafts, place))
        return result

    def draw(
        self, draw: Draw, result: StepResult[Tensor], route: Route, drafts: Position | None = None
    ) -> None:
        draw = draw._replace(logits=self._readable(draw.logits), raw=self._readable(draw.raw))
        if not self.rows_of(draw.logits):
            return
        in_shards = self._chips.shards > 1 and route < Route.ADJUSTED_LOGITS
        if self._chips.shards > 1 and not in_shards:
            draw = self._gathered(draw, route)
        arguments = self._inputs(draw, Stage.SUMMARISE if in_shards else Stage.WHOLE)
        width = min(self._geometry.shard_width if in_shards else NONE, self._config.vocab_size)
        self._launch_over_tiles(SCAN, width, arguments)
        # From the sizes alone, and not the requests, so that a trace serves them all.
        parts = min(layout.MOST_PARTS, self._chips.cores // arguments.rows, math.ceil(width / layout.GROUP))
        if parts > 1:
            arguments = arguments._replace(parts=parts)
            self._launch(SHORTLIST, arguments.rows * parts, arguments)
        if in_shards:
            own = self._chips.empty(Layout((arguments.rows, layout.CANDIDATE_WORDS), "uint32", False))
            arguments = arguments._replace(own_candidates=self._chips.buffer(own))
            for _ in range(2 if route == Route.CANDIDATES_TWICE else 1):
                self._launch(FINISH, arguments.rows, arguments)
                candidates = self._chips.gather(own, 0)
                arguments = arguments._replace(all_candidates=self._chips.buffer(candidates))
            arguments = arguments._replace(stage=Stage.MERGE)
        buffer = self._chips.buffer
        arguments = arguments._replace(
            tokens=buffer(result.tokens),
            status=buffer(result.status),
            logprobs=buffer(result.logprobs),
            ranks=buffer(result.ranks),
            top_ids=buffer(result.top_ids),
            top_logprobs=buffer(result.top_logprobs),
        )
        if drafts is not None:
            arguments = arguments._replace(
                positions=self._shape(result.tokens)[1],
                position=drafts.place,
                drafts=buffer(drafts.tensor),
                lengths=buffer(result.lengths),
            )
        self._launch(FINISH, arguments.rows, arguments)

    def append(self, tokens: Tensor, shape: tuple[int, ...], status: Tensor, undo: bool) -> None:
        """`shape` is `[rows]` or `[rows, m]`."""
        if math.prod(shape):
            page_stride, length = (0, 1) if len(shape) == 1 else (1, shape[1])
            arguments = self._common._replace(
                rows=shape[0],
                appended=Words(self._chips.buffer(tokens), page_stride, 0, length),
                status=Buffer() if status is None else self._chips.buffer(status),
                undo=undo,
            )
            self._launch(UPDATE, shape[0], arguments)

    def _route_for(self, settings: Settings) -> Route:
        if settings.logprobs is not None:
            return self.widest_route
        if settings.greedy or 0 < settings.top_k <= layout.MOST_CANDIDATES:
            return Route.CANDIDATES
        if settings.top_k or settings.top_p_cut < 1:
            return Route.ADJUSTED_LOGITS
        return Route.CANDIDATES_TWICE if settings.min_p else Route.CANDIDATES

    def _gathered(self, draw: Draw, route: Route) -> Draw:
        """The same draw from the whole vocabulary's adjusted logits, which every chip then makes."""
        adjusted, raw = draw.logits, draw.raw
        if draw.adjust:
            adjusted = self.adjust(draw.logits, draw.bitmask, keep_nans=True)
            raw = draw.logits if route == Route.ALL_LOGITS else None
        if isinstance(raw, Position):
            raw = raw._replace(tensor=self._chips.gather(raw.tensor, -1))
        elif raw is not None:
            raw = self._chips.gather(raw, -1)
        return Draw(self._chips.gather(adjusted, -1), False, draw.commit, raw=raw)

    def _store_blocks(self, plan: StepPlan) -> None:
        packed = [pack(plan, shard, self._config, self._geometry) for shard in self._shards]
        count = max(map(len, packed))
        padded = [np.pad(each, ((0, count - len(each)), (0, 0)), constant_values=NONE) for each in packed]
        blocks = self._chips.send([torch.from_numpy(each.view(np.int32)) for each in padded])
        arguments = self._common._replace(blocks=self._chips.buffer(blocks), block_count=count)
        self._launch(UPDATE, math.ceil(count / _BLOCKS_PER_CORE), arguments)

    def _row_table_parts(self) -> list[torch.Tensor]:
        return list(torch.from_numpy(self._row_tables.view(np.int32)))

    def _inputs(self, draw: Draw, stage: Stage) -> Arguments:
        return self._common._replace(
            rows=self.rows_of(draw.logits),
            stage=stage,
            adjust=draw.adjust,
            commit=draw.commit,
            logits=self._tiles(draw.logits),
            raw=Tiles() if draw.raw is None else self._tiles(draw.raw),
            masked=draw.bitmask is not None,
            grammar=Words() if draw.bitmask is None else self._grammar(draw.bitmask),
        )

    def _readable(self, logits: Tensor) -> Tensor:
        return logits if logits is None or isinstance(logits, Position) else self._chips.readable(logits)

    def _tiles(self, logits: Tensor) -> Tiles:
        tensor, place = logits if isinstance(logits, Position) else (logits, 0)
        *_, lines, width = self._shape(tensor)
        stride = layout.round_up(lines, 32) if isinstance(logits, Position) else 1
        return Tiles(self._chips.buffer(tensor), math.ceil(width / 32), stride, place)

    def _grammar(self, bitmask: Tensor) -> Words:
        tensor, place = bitmask if isinstance(bitmask, Position) else (bitmask, 0)
        *_, lines, words = self._shape(tensor)
        return Words(self._chips.buffer(tensor), lines if isinstance(bitmask, Position) else 1, place, words)

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self._chips.layout_of("a tensor", tensor).shape

    def _launch_over_tiles(self, kernel: Kernel, width: int, arguments: Arguments) -> None:
        """Rows of a band share their tiles, so they stay together unless that leaves processors idle."""
        groups, together = math.ceil(width / layout.GROUP), 1
        rows_share_tiles = arguments.logits.line_stride == 1 and arguments.raw.line_stride == 1
        workers = self._chips.cores * kernel.processors
        while rows_share_tiles and together < 32 and groups * math.ceil(arguments.rows / together) > workers:
            together *= 2
        items = groups * math.ceil(arguments.rows / together)
        helped = kernel is SCAN and together >= _LEAST_HELPED_ROWS
        arguments = arguments._replace(rows_per_item=together, item_groups=groups, helped=helped)
        self._launch(kernel._replace(helped=helped), items, arguments)

    def _launch(self, kernel: Kernel, items: int, arguments: Arguments) -> None:
        if items:
            # Powers of two, since each number of cores is a program of its own in ttnn's cache.
            cores = min(self._chips.cores, 1 << (math.ceil(items / kernel.processors) - 1).bit_length())
            words = arguments._replace(cores=cores, workers=cores * kernel.processors).words()
            with phase(kernel.name):
                self._chips.launch(kernel, cores, words, self.owned[0])
