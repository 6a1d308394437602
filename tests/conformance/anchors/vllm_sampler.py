"""vLLM's kernels, called in the order of `Sampler.sample` in its v1/worker/gpu/sample/sampler.py."""

import numpy as np
import torch

# On a GPU, batches up to this size give rows with top-p and no top-k to kernels of their own.
SMALL_BATCH = 64


class VllmBatch:
    """One step of `rows`, which are the specification's. `processed` is what vLLM draws from."""

    def __init__(self, kernels, rows, device):
        self._kernels, self._rows, self._device = kernels, rows, device
        self._slots = self._tensor(range(len(rows)), torch.int32)
        self._zeros = torch.zeros_like(self._slots)
        self._temperatures = self._parameter("temperature")
        self._histories = [[*row.prompt, *row.output] for row in rows]
        # vLLM numbers the model's inputs from 0, and draws at the number of the last.
        self._positions = self._tensor([len(history) - 1 for history in self._histories], torch.int64)

        logits = torch.from_numpy(np.stack([row.logits for row in rows])).to(device)
        self._bias(logits)
        self._penalize(logits)
        kernels.gumbel.apply_temperature(logits, self._slots, self._temperatures)
        kernels.min_p.apply_min_p(logits, self._slots, self._parameter("min_p"))
        self.processed = self._truncate(logits)

    def draw(self, seeds):
        signed = self._tensor([(seed + 2**63) % 2**64 - 2**63 for seed in seeds], torch.int64)
        arguments = (self.processed, self._slots, self._temperatures, signed, self._positions)
        return self._kernels.gumbel.gumbel_sample(*arguments, apply_temperature=False, is_drafting=False)

    def _bias(self, logits):
        params = [row.params for row in self._rows]
        biases = [each.logit_bias or {} for each in params]
        stop_counts, stop_ids = self._lists([each.stop_token_ids or () for each in params])
        self._kernels.logit_bias.apply_logit_bias(
            logits,
            self._slots,
            self._positions,
            *self._lists([each.allowed_token_ids or () for each in params]),
            *self._lists(biases),
            self._lists([bias.values() for bias in biases], torch.float32)[1],
            self._tensor([len(row.prompt) + row.params.min_tokens for row in self._rows], torch.int32),
            stop_counts,
            self._zeros,
            stop_ids,
        )

    def _penalize(self, logits):
        penalties, (count, vocab_size) = self._kernels.penalties, logits.shape
        in_prompt = logits.new_empty((count, -(-vocab_size // 32)), dtype=torch.int32)
        counts = torch.empty_like(logits, dtype=torch.int32)
        lengths, tokens = self._lists(self._histories)
        prompt_lengths = self._tensor([len(row.prompt) for row in self._rows], torch.int32)
        penalties.bincount(self._slots, tokens, prompt_lengths, lengths, in_prompt, counts, tokens.shape[1])
        amounts = [self._parameter(f"{kind}_penalty") for kind in ("repetition", "frequency", "presence")]
        penalties.apply_penalties(logits, self._slots, self._zeros, self._zeros, *amounts, in_prompt, counts)

    def _truncate(self, logits):
        module = self._kernels.top_k_top_p
        top_k = self._tensor([row.params.top_k or logits.shape[1] for row in self._rows], torch.int32)
        top_p = self._parameter("top_p")
        if self._device.type == "cuda" or len(logits) > SMALL_BATCH:
            return module.apply_top_k_top_p_triton(logits, top_k, top_p)
        # vLLM picks those kernels by the tensor's device, so the interpreter must be sent to them.
        with_top_k = torch.where(top_k < logits.shape[1], top_p, 1.0)
        logits = module.apply_top_k_top_p_triton(logits, top_k, with_top_k)
        module._apply_topp_split(logits, top_k, top_p, -np.inf, 1)
        return logits

    def _parameter(self, name):
        return self._tensor([getattr(row.params, name) for row in self._rows], torch.float32)

    def _lists(self, lists, dtype=torch.int32):
        """Their lengths, and a table of them. Its width is fixed, as a new one would compile anew."""
        table = [[*members, *[0] * (128 - len(members))] for members in lists]
        return self._tensor(map(len, lists), torch.int32), self._tensor(table, dtype)

    def _tensor(self, values, dtype):
        return torch.tensor(list(values), dtype=dtype, device=self._device)
