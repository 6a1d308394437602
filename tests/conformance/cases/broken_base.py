"""A correct backend in small steps, so that a broken one is a change to one of them."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import torch

from sampling_conformance.spec.noise import noise_of_hash, token_hash
from sampling_core import Backend, Capabilities, Settings, Status, StepResult

LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Slot:
    seed: int
    prompt_length: int
    output_length: int
    in_prompt: np.ndarray
    counts: np.ndarray
    tail: list[int]
    settings: Settings = field(init=False)


def without_nan(logits):
    return np.where(np.isnan(logits), -np.inf, logits)


def unpacked(words, size):
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")[:size]
    return np.pad(bits, (0, size - len(bits))).astype(bool)


class SoundBackend(Backend):
    """Works on one row at a time, in float64."""

    capabilities = Capabilities(capture=True)

    def __init__(self, config):
        super().__init__(config)
        self.conventions = config.conventions
        self.slots = {}
        self.rows = ()

    def prepare_step(self, plan):
        for index, history in plan.histories.items():
            self.slots[index] = self.admit(history)
        for index, settings in plan.settings.items():
            self.configure(index, settings)
        self.rows = plan.slots

    def admit(self, history):
        in_prompt, counts = np.zeros(self.config.vocab_size, bool), np.zeros(self.config.vocab_size, int)
        in_prompt[history.prompt_ids] = True
        counts[history.output_ids] = history.output_counts
        lengths = history.prompt_length, history.output_length
        return Slot(history.seed, *lengths, in_prompt, counts, history.tail.tolist())

    def configure(self, index, settings):
        self.slots[index].settings = settings

    def active(self):
        return [(row, self.slots[index]) for row, index in enumerate(self.rows) if index >= 0]

    def read(self, logits):
        return logits.detach()[: self.config.vocab_size].double().numpy()

    def apply_penalties(self, logits, bitmask):
        adjusted = torch.full((len(logits), self.config.vocab_size), -np.inf, dtype=torch.float32)
        for row, slot in self.active():
            with np.errstate(all="ignore"):
                values = self.penalize(without_nan(self.read(logits[row])), slot)
            allowed = self.allowed(slot, None if bitmask is None else bitmask[row].numpy())
            adjusted[row] = torch.from_numpy(np.where(allowed, values, -np.inf))
        return adjusted

    def penalize(self, logits, slot):
        stages = [self.scale_repeated, self.subtract_counts]
        if self.conventions.repetition_after_counts:
            stages.reverse()
        stages.insert(2 if self.conventions.bias_after_penalties else 0, self.add_bias)
        for stage in stages:
            logits = np.where(np.isinf(logits), logits, self.saturate(stage(logits, slot)))
        return logits

    def saturate(self, logits):
        return logits.clip(-LARGEST, LARGEST)

    def add_bias(self, logits, slot):
        biased = logits.copy()
        biased[slot.settings.bias_ids] += slot.settings.bias_values
        return biased

    def scale_repeated(self, logits, slot):
        penalty = self.repetition_penalties(slot)
        return np.where(logits > 0, logits / penalty, logits * penalty)

    def repetition_penalties(self, slot):
        return np.where(slot.in_prompt | (self.counts(slot) > 0), slot.settings.repetition_penalty, 1.0)

    def subtract_counts(self, logits, slot):
        counts, settings = self.counts(slot), slot.settings
        return logits - (settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0))

    def counts(self, slot):
        return slot.counts

    def allowed(self, slot, grammar):
        allowed, settings = np.ones(self.config.vocab_size, bool), slot.settings
        for words in (grammar, settings.allowed):
            if words is not None:
                allowed &= unpacked(words, len(allowed))
        if slot.output_length < settings.min_tokens:
            allowed[settings.stop_ids] = False
        for *beginning, last in settings.bad_words:
            if slot.tail[-len(beginning) :] == beginning:
                allowed[last] = False
        return allowed

    def sample(self, adjusted, raw):
        result = self.idle_result(len(adjusted))
        for row, slot in self.active():
            logits = self.read(adjusted[row])
            raw_logits = logits if raw is None else self.read(raw[row])
            result.status[row] = status = self.status(logits, raw_logits)
            if status != Status.EMPTY:
                with np.errstate(all="ignore"):
                    self.sample_row(result, row, without_nan(logits), without_nan(raw_logits), slot)
        return result

    def idle_result(self, rows):
        lists = rows, self.config.max_logprobs
        return StepResult(
            tokens=torch.zeros(rows, dtype=torch.int64),
            status=torch.full((rows,), Status.IDLE, dtype=torch.int32),
            logprobs=torch.full((rows,), -np.inf),
            ranks=torch.zeros(rows, dtype=torch.int32),
            top_ids=torch.full(lists, -1),
            top_logprobs=torch.full(lists, -np.inf),
        )

    def status(self, logits, raw):
        if not (logits > -np.inf).any():
            return Status.EMPTY
        return Status.NAN if np.isnan(logits).any() or np.isnan(raw).any() else Status.OK

    def sample_row(self, result, row, logits, raw, slot):
        settings, kept = slot.settings, self.ranking(logits)
        if len(kept) and logits[kept[0]] == np.inf:
            kept = kept[:1]
        elif len(kept):
            kept = self.truncate(kept, self.log_weights(logits[kept], settings.temperature), settings)
        if len(kept) <= 1 or self.greedy(slot):
            token = kept[0] if len(kept) else 0
        else:
            ids = np.sort(kept)
            token = ids[self.scores(logits[ids], self.noise(self.hashes(slot, ids)), settings).argmax()]
        result.tokens[row] = int(token)
        if settings.logprobs is not None and self.config.processed_logprobs:
            self.report(result, row, logits, kept, settings.temperature, settings.logprobs)
        elif settings.logprobs is not None:
            self.report(result, row, raw, self.ranking(raw), 1.0, settings.logprobs)

    def greedy(self, slot):
        return slot.settings.greedy

    def ranking(self, logits):
        alive = np.flatnonzero(logits > -np.inf)
        return alive[np.argsort(-logits[alive], kind="stable")]

    def log_weights(self, logits, temperature):
        return (logits - logits.max()) / temperature

    def truncate(self, ranking, log_weights, settings):
        """Every filter keeps the head of the ranking, so each one gives a length."""
        weights = np.exp(log_weights)
        by_min_p, by_top_k = int((weights >= settings.min_p).sum()), self.top_k(settings) or len(weights)
        summed = by_top_k if self.conventions.min_p_after_top_p else min(by_min_p, by_top_k)
        by_top_p = summed if settings.top_p_cut == 1 else self.top_p_size(weights, summed, settings.top_p_cut)
        return ranking[: max(min(by_min_p, by_top_k, by_top_p), 1)]

    def top_k(self, settings):
        return settings.top_k

    def top_p_size(self, weights, summed, cut):
        sums = np.cumsum(weights[:summed])
        return 1 + int((sums < cut * weights[:summed].sum()).sum())

    def scores(self, logits, noise, settings):
        return self.log_weights(logits, settings.temperature) + noise

    def hashes(self, slot, ids):
        return token_hash(self.seed(slot), self.position(slot), ids)

    def seed(self, slot):
        return slot.seed

    def position(self, slot):
        return (slot.prompt_length + slot.output_length - 1) % 2**32

    def noise(self, hashes):
        return noise_of_hash(hashes)

    def report(self, result, row, logits, ranking, temperature, count):
        logprobs, listed = np.full(len(logits), -np.inf), ranking[:count]
        if len(ranking) and logits[ranking[0]] == np.inf:
            logprobs[ranking[0]], listed = 0.0, listed[:1]
        elif len(ranking):
            log_weights = self.log_weights(logits[ranking], temperature)
            logprobs[ranking] = log_weights - np.log(np.exp(log_weights).sum())
        token = int(result.tokens[row])
        reported = torch.from_numpy(logprobs).float()
        result.logprobs[row] = reported[token]
        result.ranks[row] = 1 + int((logits > logits[token]).sum() + (logits[:token] == logits[token]).sum())
        result.top_ids[row, : len(listed)] = torch.from_numpy(listed)
        result.top_logprobs[row, : len(listed)] = reported[listed]

    def accumulate_counts(self, tokens, status=None, undo=False):
        for row, slot in self.active():
            if status is None or status[row] <= Status.NAN:
                ids = [token for token in tokens[row].reshape(-1).tolist() if 0 <= token < len(slot.counts)]
                self.count(slot, ids, -1 if undo else 1)
                slot.output_length += -len(ids) if undo else len(ids)
                slot.tail = slot.tail[: len(slot.tail) - len(ids)] if undo else slot.tail + ids

    def count(self, slot, ids, change):
        np.add.at(slot.counts, np.array(ids, int), change)

    def capture(self, logits, bitmask, out):
        blank = self.idle_result(len(logits))
        result = blank if out is None else dataclasses.replace(blank, tokens=out)

        def replay():
            drawn = self.step(logits, bitmask, None)
            for name in ("tokens", "status", "logprobs", "ranks", "top_ids", "top_logprobs"):
                getattr(result, name).copy_(getattr(drawn, name))
            return result

        return replay
