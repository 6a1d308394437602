"""The sampling half of vLLM's model runner, around vLLM's real classes. The caller brings the logits."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.worker.gpu.input_batch import InputBatch, post_update
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from sampling_engines.vllm._attach import attach

MAX_LENGTH = 2048


@dataclasses.dataclass
class _Progress:
    tokens: list[int]
    computed: int = 0


class Runner:
    """With a `backend` the plugin takes the samplers' place, and without one they are vLLM's own."""

    def __init__(
        self,
        backend: str | None,
        device: torch.device,
        vocab_size: int,
        max_requests: int,
        max_drafts: int = 0,
        max_logprobs: int = 20,
        reasoning_config: Any = None,
        watermarker: Any = None,
        starting_up: bool = False,
        draft_sample_method: str = "greedy",
        **sampler_options: Any,
    ) -> None:
        self.device, self.vocab_size, self.max_num_reqs = device, vocab_size, max_requests
        self.model_config = SimpleNamespace(max_logprobs=max_logprobs, max_model_len=MAX_LENGTH)
        self.req_states = RequestState(max_requests, MAX_LENGTH, MAX_LENGTH, max_drafts, vocab_size, device)
        self.vllm_config = config = SimpleNamespace(reasoning_config=reasoning_config)
        arguments = (config, max_requests, vocab_size, device, self.req_states)
        sampler_options["num_speculative_tokens"] = max_drafts + 1
        if watermarker is None:
            self.sampler = Sampler(*arguments, **sampler_options)
        else:
            self.sampler = GPUWatermarkSampler(watermarker, *arguments, **sampler_options)
        self.speculative_config = speculation = SimpleNamespace(
            draft_sample_method=draft_sample_method,
            num_speculative_tokens=max_drafts,
            enable_adaptive_verification=False,
            rejection_sample_method="standard",
            fly_entropy_threshold=0.0,
            fly_entropy_top_k=1,
        )
        self.rejection_sampler = RejectionSampler(self.sampler, speculation, device) if max_drafts else None
        self.prompt_logprobs_worker = PromptLogprobsWorker(max_requests, device, self.sampler.logprobs_mode)
        self.requests: dict[str, _Progress] = {}
        if backend and attach(self, backend) and not starting_up:
            self.sampler.end_start_up()

    def add(self, name: str, params: Any, prompt: list[int], output: Sequence[int] = ()) -> None:
        """As in vLLM, a name that is live already loses its slot first. Call `flush` after the last one."""
        tokens = [*prompt, *output]
        self.req_states.remove_request(name)
        self.req_states.add_request(name, len(prompt), tokens, 0, MAX_LENGTH - len(prompt))
        self.sampler.add_request(self.req_states.req_id_to_index[name], params)
        self.requests[name] = _Progress(tokens)

    def remove(self, name: str) -> None:
        self.req_states.remove_request(name)
        del self.requests[name]

    def flush(self) -> None:
        self.req_states.apply_staged_writes()
        self.sampler.apply_staged_writes()

    def batch(
        self, names: Sequence[str], drafts: Mapping[str, list[int]] = {}, chunk: int = MAX_LENGTH
    ) -> InputBatch:
        """Each request is fed at most `chunk` of the tokens that it has not computed, and then its drafts."""

        def on_device(values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)

        requests = [self.requests[name] for name in names]
        slots = np.array([self.req_states.req_id_to_index[name] for name in names], np.intp)
        fed = [
            r.tokens[r.computed :][:chunk] + drafts.get(n, []) for n, r in zip(names, requests, strict=True)
        ]
        computed = np.array([request.computed for request in requests], np.int32)
        scheduled = np.array([len(tokens) for tokens in fed], np.int32)
        counts = np.array([1 + len(drafts.get(name, [])) for name in names], np.int32)
        starts, offsets = (np.cumsum([0, *each], dtype=np.int32) for each in (scheduled, counts))
        places = np.arange(offsets[-1]) - offsets[:-1].repeat(counts)
        prefill_lengths = self.req_states.prefill_len.np[slots]
        fields = dict.fromkeys(field.name for field in dataclasses.fields(InputBatch)) | {
            "req_ids": list(names),
            "num_reqs": len(names),
            "idx_mapping": on_device(slots, torch.int64),
            "idx_mapping_np": slots,
            "expanded_idx_mapping": on_device(slots.repeat(counts), torch.int64),
            "expanded_local_pos": on_device(places),
            "num_scheduled_tokens": scheduled,
            "num_tokens": int(starts[-1]),
            "num_draft_tokens": int(offsets[-1]) - len(names),
            "query_start_loc": on_device(starts),
            "query_start_loc_np": starts,
            "seq_lens": on_device(computed + scheduled),
            "seq_lens_cpu_upper_bound": torch.from_numpy(computed + scheduled),
            "prefill_len_np": prefill_lengths,
            "num_computed_prefill_tokens_np": np.minimum(computed, prefill_lengths),
            "is_prefilling_np": computed < prefill_lengths,
            "num_draft_tokens_per_req": counts - 1,
            "has_prefill": bool((computed < prefill_lengths).any()),
            "input_ids": on_device(np.concatenate(fed)),
            "positions": on_device(
                np.arange(starts[-1]) + (computed - starts[:-1]).repeat(scheduled), torch.int64
            ),
            "logits_indices": on_device((starts[1:] - counts).repeat(counts) + places, torch.int64),
            "cu_num_logits": on_device(offsets),
            "cu_num_logits_np": offsets,
            "has_structured_output_reqs": False,
        }
        return InputBatch(**fields)

    def sample(self, logits: torch.Tensor, batch: InputBatch, draft_logits: Any = None) -> Any:
        if batch.num_draft_tokens:
            return self.rejection_sampler(logits, batch, draft_logits)
        return self.sampler(logits, batch)

    def commit(self, batch: InputBatch, output: Any) -> list[list[int]]:
        """Do what the runner and the scheduler do after a turn. Returns each request's new tokens."""
        states = self.req_states
        post_update(
            batch.idx_mapping,
            states.num_computed_tokens.gpu,
            states.last_sampled_tokens,
            self.sampler.penalties_state.output_bin_counts,
            output.sampled_token_ids,
            output.num_sampled,
            output.num_rejected,
            batch.query_start_loc,
            states.all_token_ids.gpu,
            states.total_len.gpu,
        )
        runs, lengths = output.sampled_token_ids.tolist(), output.num_sampled.tolist()
        emitted = [run[:length] for run, length in zip(runs, lengths, strict=True)]
        accepted = batch.num_scheduled_tokens - output.num_rejected.cpu().numpy()
        for name, tokens, count in zip(batch.req_ids, emitted, accepted.tolist(), strict=True):
            self.requests[name].tokens += tokens
            self.requests[name].computed += count
        return emitted
