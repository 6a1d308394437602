"""The launches and the exchanges of each call on a mesh of several shards (docs/shards.md)."""

from sampling_core.backend import Exchanges, RowParams, StepResult

from . import _layout as layout
from ._chips import Kernel, Tensor, TensorSpec
from ._geometry import round_up
from ._launch import HASHES, WEIGHTS, Draw, Launcher
from ._layout import CHUNK, MESSAGE_HEADER_BYTES, Arguments, Buffer, Message, TokenScope

OFFER = Kernel("offer", workspace_bytes=120 * 1024)
TALLY = Kernel("tally", workspace_bytes=76 * 1024)
CONCLUDE = Kernel("conclude", workspace_bytes=76 * 1024)
JOIN = Kernel("join", workspace_bytes=3 * 1024)
SCORE_SHARDS = Kernel("score_shards", workspace_bytes=76 * 1024)

_BINS = 2**layout.CUT_BITS


class MeshLauncher(Launcher):
    """Arguments hold only addresses, so a call keeps its tensors in `held` until its last launch.

    That also gives each exchange tensors of its own, which a chip that is ahead cannot overwrite too early.
    """

    def draw(self, batch: Arguments, draw: Draw, result: StepResult[Tensor], exchanges: Exchanges) -> None:
        if batch.rows:
            held: list[Tensor] = []
            self._launch(CONCLUDE, self._with_outputs(self._agree(batch, draw, exchanges, held), result))

    def write_kept(self, batch: Arguments, draw: Draw, kept: Tensor, exchanges: Exchanges) -> None:
        if batch.rows:
            held: list[Tensor] = []
            arguments = self._agree(batch._replace(keeps=True), draw, exchanges, held)
            size = 4 * self._geometry.shard_width // CHUNK
            arguments = self._exchange(TALLY, arguments, Message.KEPT_SET, size, held)
            self._launch(JOIN, arguments._replace(kept=self._chips.buffer(kept)))

    def draw_with(self, params: RowParams, draw: Draw, result: StepResult[Tensor]) -> None:
        """The host cannot see which exchanges these rows would need, so every chip gets them whole."""
        if self._views.shape(result.tokens)[-1]:
            draw = draw._replace(logits=self._gather(draw.logits, -1))
        super().draw_with(params, draw, result)

    def _score_rows(self, batch: Arguments, draw: Draw) -> None:
        held: list[Tensor] = []
        arguments, size = self._scan(batch, draw, TokenScope.OWN_SHARD), 4 * batch.scored_count
        arguments = self._offer(SCORE_SHARDS, arguments, batch.max_logprobs, size, held)
        arguments = self._weigh_against_best(SCORE_SHARDS, arguments, draw)
        arguments = self._exchange(SCORE_SHARDS, arguments, Message.SUMS, MESSAGE_HEADER_BYTES + size, held)
        self._launch(SCORE_SHARDS, arguments)

    def _agree(self, batch: Arguments, draw: Draw, exchanges: Exchanges, held: list[Tensor]) -> Arguments:
        """Makes the exchanges. Returns the arguments for the kernel that takes in the last of them."""
        arguments = self._summarise(batch, draw, TokenScope.OWN_SHARD, HASHES)
        held.append(self._pages(batch.rows, layout.FINDINGS_BYTES))
        arguments = arguments._replace(findings=self._chips.buffer(held[-1]))
        arguments = self._offer(OFFER, arguments, exchanges.top, layout.OFFERED_CANDIDATES_BYTES, held)
        for _ in range(layout.CUT_ROUNDS * exchanges.top_k_cut):
            arguments = self._exchange(TALLY, arguments, Message.TOP_K_HISTOGRAM, 4 * _BINS, held)
        if exchanges.sums:
            arguments = self._weigh_against_best(TALLY, arguments, draw)
            arguments = self._exchange(TALLY, arguments, Message.SUMS, layout.SUMS_BYTES, held)
        for _ in range(layout.CUT_ROUNDS * exchanges.top_p_cut):
            arguments = self._exchange(TALLY, arguments, Message.TOP_P_HISTOGRAM, 8 * _BINS, held)
        return arguments

    def _offer(
        self, kernel: Kernel, arguments: Arguments, top: int, body_bytes: int, held: list[Tensor]
    ) -> Arguments:
        offset = MESSAGE_HEADER_BYTES + round_up(8 * min(top, self._geometry.shard_width), 64)
        arguments = arguments._replace(offer_body_offset=offset)
        arguments = self._exchange(kernel, arguments, Message.OFFER, offset + body_bytes, held)
        return arguments._replace(offers=arguments.received)

    def _weigh_against_best(self, kernel: Kernel, arguments: Arguments, draw: Draw) -> Arguments:
        """The weighing gets the row's best logit from the launch that takes in the offers."""
        if arguments.received_kind == Message.OFFER:
            self._launch(kernel, arguments)
            arguments = arguments._replace(received=Buffer(), received_kind=Message.NOTHING)
        self._weigh(arguments, draw, WEIGHTS)
        return arguments

    def _exchange(
        self, kernel: Kernel, arguments: Arguments, kind: Message, size: int, held: list[Tensor]
    ) -> Arguments:
        """Has the kernel write a message of `size` bytes for each row, and gathers those of all shards."""
        own = self._pages(arguments.rows - arguments.first_row, size)
        self._launch(kernel, arguments._replace(sent=self._chips.buffer(own), sent_kind=kind))
        held += [own, self._gather(own, 0)]
        return arguments._replace(received=self._chips.buffer(held[-1]), received_kind=kind)

    def _pages(self, rows: int, size: int) -> Tensor:
        """Pages of a multiple of 64 bytes are aligned on every chip, so a collective need not pad them."""
        return self._reserve.empty(TensorSpec((rows, round_up(size, 64) // 4), "uint32", False))

    def _gather(self, tensor: Tensor, axis: int) -> Tensor:
        spec = self._chips.spec_of("a tensor", tensor)
        shape = list(spec.shape)
        shape[axis] *= self._chips.shards
        gathered = self._reserve.empty(spec._replace(shape=tuple(shape)))
        self._chips.gather(tensor, axis, gathered)
        return gathered
