"""One tensor-parallel rank: vLLM's own `GPUModelRunner.sample`, groups and head, with a scripted model."""

from types import SimpleNamespace

import numpy as np
import torch
from peers.vllm_runner import Runner
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker
from vllm_decoding import BACKEND, DEVICE, MAX_REQUESTS, VOCAB_SIZE

from sampling_engines.vllm._attach import attach
from sampling_engines.vllm._shards import choose_shard


class ModelWithoutLocalLogits:
    """Its hidden states are its logits, so that a test can script them."""

    def __init__(self, **head_options):
        # With this padding the second of two shards starts at 504, within a word of a bitmask.
        self.lm_head = ParallelLMHead(VOCAB_SIZE, 1, padding_size=16, **head_options)
        self.lm_head.quant_method = SimpleNamespace(apply=self._own_columns)
        self.logits_processor = LogitsProcessor(VOCAB_SIZE)

    def compute_logits(self, hidden_states):
        return self.logits_processor(self.lm_head, hidden_states)

    @staticmethod
    def _own_columns(head, hidden_states, bias):
        # Padding that was taken for tokens would win every draw, and add to the count of NaNs.
        padding = torch.tensor([99, torch.nan] * 4).expand(len(hidden_states), -1)
        return torch.cat((hidden_states, padding), 1).chunk(head.tp_size, 1)[head.tp_rank].clone()


class Model(ModelWithoutLocalLogits):
    def compute_logits_local(self, hidden_states):
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=True)


class Rank(Runner):
    def __init__(
        self,
        model=None,
        state=DefaultModelState,
        lora=None,
        masked=None,
        allowed=None,
        backend=BACKEND,
        **options,
    ):
        """`allowed` has the tokens that a grammar leaves to each request that has one."""
        super().__init__(None, DEVICE, VOCAB_SIZE, MAX_REQUESTS, **options)
        self.parallel_config = SimpleNamespace(tensor_parallel_size=get_tp_group().world_size)
        self.lora_config, self.batch_sharder, self._allowed = lora, None, allowed or {}
        self.speculator = SimpleNamespace(draft_logits=None)
        self.model_state = object.__new__(state)
        self.model = self.model_state.model = model or Model()
        self.masked_token_ids = masked and torch.tensor(masked)
        self._places = places = options.get("max_drafts", 0) + 1
        self.structured_outputs_worker = StructuredOutputsWorker(
            MAX_REQUESTS * places, VOCAB_SIZE, DEVICE, places
        )
        attach(self, backend, choose_shard(self, backend))
        if not options.get("starting_up"):
            self.sampler.end_start_up()

    def sample(self, logits, batch):
        hidden_states = logits.new_zeros(batch.num_tokens, VOCAB_SIZE)
        hidden_states[batch.logits_indices] = logits
        return GPUModelRunner.sample(self, hidden_states, batch, self._grammars(batch))[0]

    def _grammars(self, batch):
        if not (names := [name for name in batch.req_ids if name in self._allowed]):
            return None
        batch.has_structured_output_reqs = True
        bits = np.stack([np.isin(np.arange(1024), self._allowed[name]) for name in names])
        bitmask = np.packbits(bits, axis=1, bitorder="little").view(np.int32).repeat(self._places, 0)
        return SimpleNamespace(structured_output_request_ids=names, grammar_bitmask=bitmask)
