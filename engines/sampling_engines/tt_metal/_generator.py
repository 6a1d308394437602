"""`TTSampling` and `SamplingGenerator`, which take the place of those in `models/common/sampling`."""

from collections.abc import Iterable, Sequence
from typing import Any

from sampling_core import InvalidParams

from ._histories import Histories, read_histories, read_slots, without_final_zeros
from ._lanes import Lanes, Output, Recording
from ._layout import Layout
from ._params import Fields, fields_of, format_sampling_params, has_penalties, listed
from ._seeds import SeedManager, read_integers, read_moves, require_one_to_replicate


class TTSampling:
    """Draws with a top-k, a top-p and an inverse temperature for each lane. By default all are greedy."""

    def __init__(
        self,
        mesh_device: Any,
        tt_ccl: Any,
        args: Any,
        k: Any = None,
        p: Any = None,
        temp: Any = None,
        *,
        cq_id: int = 0,
    ) -> None:
        layout = Layout.of_model(args, mesh_device, tt_ccl, cq_id)
        self.mesh_device, self.max_batch_size = mesh_device, layout.group_lanes
        self.vocab_size, self.padded_vocab_size = layout.vocab_size, layout.padded_vocab_size
        self.max_top_k = layout.vocab_size
        gathering = getattr(args, "model_config", {}).get("SAMPLING_AG_CONFIG", {})
        self._allows_argmax = bool(gathering.get("allow_force_argmax"))
        self.lanes = Lanes(layout)
        self.reset_params(k, p, temp)

    @classmethod
    def num_single_device_vocab_splits(cls, padded_vocab_size: int) -> int:
        """Models sample on the host where this is None. Here one chip takes any vocabulary whole."""
        return 1

    @property
    def force_argmax_sampling(self) -> bool:
        """What tt-metal would report. It changes nothing here, where one kernel serves all lanes."""
        return self._allows_argmax and all(params.top_k == 1 for params in self.lanes.params)

    def reset_params(
        self,
        k: Any,
        p: Any,
        temp: Any,
        enable_log_probs: Any = False,
        num_logprobs: Any = None,
        empty_slots: Iterable[int] | None = None,
    ) -> None:
        given = {"top_k": k, "top_p": p, "temperature": temp, "enable_log_probs": enable_log_probs}
        count = self.lanes.layout.lanes
        self.lanes.stage({name: listed(each, count) for name, each in given.items() if each is not None})
        self.lanes.send()

    def forward(self, x: Any, tt_out_tok: Any = None) -> Output:
        return self.lanes.draw(x, tt_out_tok)

    __call__ = forward


class SamplingGenerator:
    """The parameters, seeds, histories and traces of a model's lanes. A refused call changes none of them."""

    def __init__(self, *, args: Any, mesh_device: Any, tt_ccl: Any, cq_id: int = 0) -> None:
        self.args, self.mesh_device, self.cq_id = args, mesh_device, cq_id
        self.tt_sampling = TTSampling(mesh_device, tt_ccl, args, cq_id=cq_id)
        self._lanes = self.tt_sampling.lanes
        self._layout = self._lanes.layout
        self.seed_manager = SeedManager(self._lanes, getattr(args, "salt_duplicate_seeds", True))
        self._needs_reload = False
        self._bucket: int | None = None
        # One trace serves all parameters, so they differ only in their bucket and in having a bitmask.
        self._recordings: dict[tuple[int | None, bool], Recording] = {}

    @property
    def _penalties_active(self) -> bool:
        """tt-metal's own callers read this."""
        return any(map(has_penalties, self._lanes.params))

    def apply_prefill_state(
        self,
        *,
        sampling_params: Any,
        prompt_tokens: Any,
        empty_slots: Iterable[int],
        replicate_seeds: bool = True,
    ) -> None:
        """Starts requests from formatted parameters. As in tt-metal, it replaces every lane's history."""
        if sampling_params.seed is None:
            raise InvalidParams("sampling_params must be formatted (seed should be a list, not None)")
        seeds = read_integers("seeds", sampling_params.seed, self._layout.lanes)
        slots = read_slots(empty_slots, self._layout.lanes)
        if replicate_seeds and any(seed is not None for seed in seeds):
            require_one_to_replicate(slots)
        replicates, prompts = replicate_seeds and len(slots) == 1, self._prompts(prompt_tokens)
        if replicates and not any(len(prompt) for slot, prompt in prompts.items() if slot):
            # Some models give the prompt once, and not in every row.
            prompts = dict.fromkeys(prompts, prompts[0])
        if len(slots) > 1:
            # A batched prefill pads its shorter prompts with 0, and gives no lengths.
            prompts = {slot: without_final_zeros(prompt) for slot, prompt in prompts.items()}
        self._lanes.stage(fields_of(sampling_params, self._layout.lanes), prompts, self._outputs(None))
        self.seed_manager.reset_seed(seeds, slots)
        self.seed_manager.get_new_values(slots, replicates)

    def apply_decode_state(
        self,
        sampling_params_chunks: Sequence[Any],
        *,
        reload_sampling_params: bool,
        reset_sampling_state: bool,
        prompt_tokens: Any = None,
        output_tokens: Any = None,
        sampling_state_slots: Iterable[int] | None = None,
    ) -> None:
        """Takes unformatted parameters, a chunk for each group, and histories. It leaves the seeds alone."""
        commands = {
            "reload_sampling_params": reload_sampling_params,
            "reset_sampling_state": reset_sampling_state,
        }
        self.validate_decode_state_commands(**commands)
        slots = None if sampling_state_slots is None else list(sampling_state_slots)
        self._change(
            self._joined(sampling_params_chunks) if reload_sampling_params else None,
            self._prompts(prompt_tokens, slots) if reset_sampling_state else None,
            self._outputs(output_tokens, slots) if reset_sampling_state else None,
        )
        self.commit_decode_state_commands(**commands, sampling_state_slots=slots)

    def apply_slot_remap(self, remap: Any) -> None:
        """Seeds move at once. The next decode must then give all parameters and histories again."""
        moves = read_moves(remap, self._layout.lanes)
        self.seed_manager.move(moves)
        self._needs_reload |= bool(moves)

    def validate_decode_state_commands(
        self, *, reload_sampling_params: bool, reset_sampling_state: bool
    ) -> None:
        if self._needs_reload and not (reload_sampling_params and reset_sampling_state):
            raise InvalidParams(
                "a decode after a slot remap requires reload_sampling_params=True and "
                "reset_sampling_state=True, for all slots"
            )

    def commit_decode_state_commands(
        self,
        *,
        reload_sampling_params: bool,
        reset_sampling_state: bool,
        sampling_state_slots: Iterable[int] | None = None,
    ) -> None:
        if reload_sampling_params and reset_sampling_state and sampling_state_slots is None:
            self._needs_reload = False

    def reset_sampling_params(self, sampling_params: Any, empty_slots: Iterable[int] | None = None) -> None:
        """Takes formatted parameters for every lane, whatever `empty_slots` is."""
        self._change(fields=fields_of(sampling_params, self._layout.lanes))

    def reset_prompt_tokens(self, prompt_tokens: Any, slots: Iterable[int] | None = None) -> None:
        self._change(prompts=self._prompts(prompt_tokens, slots))

    def reset_output_state(self, tokens: Any = None, slots: Iterable[int] | None = None) -> None:
        self._change(outputs=self._outputs(tokens, slots))

    def reset_penalty_counts(self) -> None:
        self.reset_output_state()

    def sample(
        self,
        logits: Any,
        *,
        enable_trace: bool = True,
        tt_out_tok: Any = None,
        skip_precompile: bool = False,
        count_tokens: bool = True,
        grammar_bitmask: Any = None,
    ) -> Output:
        """Draws a token for each lane. A draw that is not counted is never traced."""
        if not (enable_trace and count_tokens):
            return self._lanes.draw(logits, tt_out_tok, grammar_bitmask, count_tokens)
        return self._recording(logits, tt_out_tok, grammar_bitmask).replay(grammar_bitmask)

    def precompile(
        self, logits: Any, *, tt_out_tok: Any = None, all_configs: bool = False, grammar_bitmask: Any = None
    ) -> None:
        """Always compiles for all parameters. It counts nothing, and leaves `tt_out_tok` alone."""
        self._lanes.warm_up(logits)

    def capture_trace(
        self,
        logits: Any,
        *,
        tt_out_tok: Any = None,
        skip_precompile: bool = False,
        grammar_bitmask: Any = None,
    ) -> Output:
        """Records a step without drawing, and returns the tensor that its tokens will be in."""
        if earlier := self._recordings.pop((self._bucket, grammar_bitmask is not None), None):
            earlier.release()
        return self._recording(logits, tt_out_tok, grammar_bitmask).tokens, None

    def reset_trace(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].release()

    def set_trace_bucket(self, bucket: int | None) -> None:
        self._bucket = bucket

    def _recording(self, logits: Any, out: Any, bitmask: Any) -> Recording:
        key = self._bucket, bitmask is not None
        if key not in self._recordings:
            self._recordings[key] = self._lanes.record(logits, out, bitmask is not None)
        recording = self._recordings[key]
        for name, given, recorded in (
            ("logits", logits, recording.logits),
            ("output", out, recording.tokens),
        ):
            if given is not None and given is not recorded:
                raise InvalidParams(
                    f"the {name} tensor does not match the tensor used during trace capture: "
                    "call reset_trace() first"
                )
        return recording

    def _change(
        self, fields: Fields | None = None, prompts: Histories | None = None, outputs: Histories | None = None
    ) -> None:
        self._lanes.stage(fields, prompts, outputs)
        self._lanes.send()

    def _joined(self, chunks: Sequence[Any]) -> Fields:
        if len(chunks) not in (1, self._layout.groups):
            raise InvalidParams(f"got {len(chunks)} chunks of parameters for {self._layout.groups} groups")
        count = self._layout.lanes // len(chunks)
        parts = [fields_of(format_sampling_params(chunk, count), count) for chunk in chunks]
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def _prompts(self, table: Any, slots: Iterable[int] | None = None) -> Histories:
        return read_histories("prompt_tokens", table, self._layout, slots)

    def _outputs(self, table: Any, slots: Iterable[int] | None = None) -> Histories:
        return read_histories("output_tokens", table, self._layout, slots)
