"""The kernel launches that make up each call of the backend."""

import math
from typing import NamedTuple

from sampling_core.backend import BackendConfig, StepResult, phase

from ._chips import Chips, Kernel, Tensor, TensorSpec
from ._declarations import words_of
from ._exchange import Exchange
from ._geometry import round_up
from ._layout import BLOCK, CANDIDATE_WORDS, MOST_PARTS, TILE, Arguments, Buffer, Tiles, TokenScope, Words
from ._state import State

SCAN = Kernel("scan", processors=2, workspace_bytes=88 * 1024)
PENALTIES = Kernel("penalties", processors=2, workspace_bytes=72 * 1024)
SHORTLIST = Kernel("shortlist", processors=1, workspace_bytes=112 * 1024)
FINISH = Kernel("finish", processors=1, workspace_bytes=128 * 1024)
UPDATE = Kernel("update", processors=1, workspace_bytes=8 * 1024)

_PATCHES_PER_CORE = 16
# A processor keeps one row in four for itself, so its three helpers all have work only from four rows on.
_LEAST_ROWS_FOR_HELPERS = 4


class Position(NamedTuple):
    """Stands for `tensor[:, place]` of a tensor with three axes, which the kernels read without a copy."""

    tensor: Tensor
    place: int


class Draw(NamedTuple):
    """What to draw from, and how."""

    logits: Tensor
    adjust: bool
    """Whether section 2 is still to be applied."""
    commit: bool = False
    """Whether to append the token that is drawn."""
    bitmask: Tensor = None
    raw: Tensor = None
    """Only without `adjust`: otherwise `logits` are the raw ones."""


class Launcher:
    def __init__(self, chips: Chips, config: BackendConfig, state: State) -> None:
        self._chips, self._config, self._slots = chips, config, state.slots
        self._shard_width = state.geometry.shard_width
        self._common = state.arguments()

    def store_patches(self, patches: Tensor) -> None:
        count = self._shape(patches)[0]
        arguments = self._common._replace(patches=self._chips.buffer(patches), patch_count=count)
        self._launch(UPDATE, math.ceil(count / _PATCHES_PER_CORE), arguments)

    def update_bans(self, rows: int) -> None:
        """Bans the stop ids and bad words that are due in each row, by appending no tokens to it."""
        self._launch(UPDATE, rows, self._common._replace(rows=rows))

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

    def adjust(self, logits: Tensor, bitmask: Tensor, keep_nans: bool = False) -> Tensor:
        """Each shard's adjusted logits, in a new tensor."""
        logits, rows = self._readable(logits), self.rows_of(logits)
        adjusted = self._chips.empty(TensorSpec((1, 1, rows, self._shard_width), "float32", True))
        arguments = self._inputs(Draw(logits, adjust=True, bitmask=bitmask), TokenScope.OWN_SHARD)
        arguments = arguments._replace(adjusted=self._tiles(adjusted), keep_nans=keep_nans)
        self._launch_over_tiles(PENALTIES, self._shard_width, arguments)
        return adjusted

    def draw(
        self, draw: Draw, result: StepResult[Tensor], exchange: Exchange, drafts: Position | None = None
    ) -> None:
        """The scan, the shortlist and the finish. On a mesh, the chips exchange logits or candidates too."""
        draw = draw._replace(logits=self._readable(draw.logits), raw=self._readable(draw.raw))
        if not self.rows_of(draw.logits):
            return
        in_shards = self._chips.shards > 1 and exchange < Exchange.ADJUSTED_LOGITS
        if self._chips.shards > 1 and not in_shards:
            draw = self._gather_logits(draw, exchange)
        arguments = self._scan(draw, TokenScope.OWN_SHARD if in_shards else TokenScope.VOCABULARY)
        if in_shards:
            # Arguments hold only addresses, so these tensors must stay referenced until the last launch.
            own = self._chips.empty(TensorSpec((arguments.rows, CANDIDATE_WORDS), "uint32", False))
            arguments = arguments._replace(own_candidates=self._chips.buffer(own))
            for _ in range(2 if exchange == Exchange.CANDIDATES_TWICE else 1):
                self._launch(FINISH, arguments.rows, arguments)
                candidates = self._chips.gather(own, 0)
                arguments = arguments._replace(all_candidates=self._chips.buffer(candidates))
            arguments = arguments._replace(scope=TokenScope.CANDIDATES)
        self._launch(FINISH, arguments.rows, self._with_outputs(arguments, result, drafts))

    def verify(
        self, logits: Tensor, drafts: Tensor, bitmask: Tensor, exchange: Exchange
    ) -> StepResult[Tensor]:
        """A step for each position. The finish skips the rows whose run has ended."""
        logits = self._readable(logits)
        rows, positions, _ = self._shape(logits)
        result = self.new_result(rows, None, positions)
        for place in range(positions):
            mask = None if bitmask is None else Position(bitmask, place)
            draw = Draw(Position(logits, place), adjust=True, commit=True, bitmask=mask)
            self.draw(draw, result, exchange, Position(drafts, place))
        return result

    def new_result(self, rows: int, out: Tensor, positions: int = 0) -> StepResult[Tensor]:
        def empty(dtype: str, *shape: int) -> Tensor:
            return self._chips.empty(TensorSpec((rows, *shape), dtype, False))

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

    def _scan(self, draw: Draw, scope: TokenScope) -> Arguments:
        """Launches the scan and, given cores to spare, the shortlist. Returns the finish's arguments."""
        arguments, width = self._inputs(draw, scope), self._config.vocab_size
        if scope == TokenScope.OWN_SHARD:
            width = min(width, self._shard_width)
        self._launch_over_tiles(SCAN, width, arguments)
        # This depends on the sizes alone and not on the requests, so that one trace serves any requests.
        parts = min(MOST_PARTS, self._chips.cores // arguments.rows, math.ceil(width / BLOCK))
        if parts > 1:
            arguments = arguments._replace(parts=parts)
            self._launch(SHORTLIST, arguments.rows * parts, arguments)
        return arguments

    def _gather_logits(self, draw: Draw, exchange: Exchange) -> Draw:
        """The same draw from the whole vocabulary's adjusted logits, which every chip then makes."""
        adjusted, raw = draw.logits, draw.raw
        if draw.adjust:
            adjusted = self.adjust(draw.logits, draw.bitmask, keep_nans=True)
            raw = draw.logits if exchange == Exchange.ALL_LOGITS else None
        if isinstance(raw, Position):
            raw = raw._replace(tensor=self._chips.gather(raw.tensor, -1))
        elif raw is not None:
            raw = self._chips.gather(raw, -1)
        return Draw(self._chips.gather(adjusted, -1), adjust=False, commit=draw.commit, raw=raw)

    def _inputs(self, draw: Draw, scope: TokenScope) -> Arguments:
        return self._common._replace(
            rows=self.rows_of(draw.logits),
            scope=scope,
            adjust=draw.adjust,
            commit=draw.commit,
            logits=self._tiles(draw.logits),
            raw=Tiles() if draw.raw is None else self._tiles(draw.raw),
            masked=draw.bitmask is not None,
            grammar=Words() if draw.bitmask is None else self._grammar(draw.bitmask),
        )

    def _with_outputs(
        self, arguments: Arguments, result: StepResult[Tensor], drafts: Position | None
    ) -> Arguments:
        buffer = self._chips.buffer
        if drafts is not None:
            arguments = arguments._replace(
                positions=self._shape(result.tokens)[1],
                position=drafts.place,
                drafts=buffer(drafts.tensor),
                lengths=buffer(result.lengths),
            )
        return arguments._replace(
            tokens=buffer(result.tokens),
            status=buffer(result.status),
            logprobs=buffer(result.logprobs),
            ranks=buffer(result.ranks),
            top_ids=buffer(result.top_ids),
            top_logprobs=buffer(result.top_logprobs),
        )

    def _readable(self, logits: Tensor) -> Tensor:
        return logits if logits is None or isinstance(logits, Position) else self._chips.readable(logits)

    def _tiles(self, logits: Tensor) -> Tiles:
        tensor, place = logits if isinstance(logits, Position) else (logits, 0)
        *_, lines, width = self._shape(tensor)
        # With three axes, each row's positions are padded to whole tiles.
        stride = round_up(lines, TILE) if isinstance(logits, Position) else 1
        return Tiles(self._chips.buffer(tensor), math.ceil(width / TILE), stride, place)

    def _grammar(self, bitmask: Tensor) -> Words:
        tensor, place = bitmask if isinstance(bitmask, Position) else (bitmask, 0)
        *_, lines, words = self._shape(tensor)
        return Words(self._chips.buffer(tensor), lines if isinstance(bitmask, Position) else 1, place, words)

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return self._chips.spec_of("a tensor", tensor).shape

    def _launch_over_tiles(self, kernel: Kernel, width: int, arguments: Arguments) -> None:
        """Cuts the logits into work items, each one block of tiles for a few rows.

        An item reads whole tiles, which hold 32 rows. So the more rows it takes, the less is read twice, and
        items are made larger for as long as there are more of them than processors.
        """
        blocks, rows, rows_per_item = math.ceil(width / BLOCK), arguments.rows, 1
        workers = self._chips.cores * kernel.processors
        if arguments.logits.line_stride == 1 and arguments.raw.line_stride == 1:
            while rows_per_item < TILE and blocks * math.ceil(rows / rows_per_item) > workers:
                rows_per_item *= 2
        helpers = kernel is SCAN and rows_per_item >= _LEAST_ROWS_FOR_HELPERS
        arguments = arguments._replace(
            rows_per_item=rows_per_item, blocks_per_row=blocks, has_helpers=helpers
        )
        self._launch(
            kernel._replace(has_helpers=helpers), blocks * math.ceil(rows / rows_per_item), arguments
        )

    def _launch(self, kernel: Kernel, items: int, arguments: Arguments) -> None:
        if items:
            # Each number of cores is a program of its own in ttnn's cache, so only powers of two are used.
            cores = min(self._chips.cores, 1 << (math.ceil(items / kernel.processors) - 1).bit_length())
            arguments = arguments._replace(cores=cores, workers=cores * kernel.processors)
            with phase(kernel.name):
                self._chips.launch(kernel, cores, list(words_of(arguments)), self._slots)
