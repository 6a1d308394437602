"""The sound backend with every feature that engines use, again in small steps."""

import copy
import dataclasses

import numpy as np
import torch
from broken_base import Slot, SoundBackend, unpacked, without_nan

from sampling_conformance.spec.noise import uniform_of_hash
from sampling_core import Capabilities, ScoreResult, Status


class SoundEngineBackend(SoundBackend):
    """`verify_drafts` is the interface's default."""

    capabilities = Capabilities(
        capture=True,
        features=(
            *("device_rows", "positions", "device_counts", "min_tokens_yields"),
            *("verify_packed", "trees", "draft_probs", "kept", "score", "draw"),
        ),
    )

    def prepare_step(self, plan):
        super().prepare_step(dataclasses.replace(plan, histories=plan.token_histories))

    def admit(self, history):
        prompt, output, size = self.ids(history.prompt), self.ids(history.output), self.config.vocab_size
        in_prompt = np.isin(np.arange(size), prompt) & self.conventions.repetition_sees_prompt
        counts = np.bincount(output[(output >= 0) & (output < size)], minlength=size)
        return Slot(history.seed, len(prompt), len(output), in_prompt, counts, output.tolist())

    def ids(self, tokens):
        return np.array(tokens.tolist(), dtype=np.int64)

    def active(self):
        if self.row_selection.slots is None:
            return super().active()
        slots = self.selected_slots()
        return [(row, self.slots[index]) for row, index in enumerate(slots) if self.has_request(slots, row)]

    def selected_slots(self):
        return self.row_selection.slots.tolist()

    def has_request(self, slots, row):
        return slots[row] in self.slots and slots[row] not in slots[:row]

    def sample_row(self, result, row, logits, raw, slot):
        self.row = row
        super().sample_row(result, row, logits, raw, slot)

    def position(self, slot):
        given = self.row_selection.positions
        return super().position(slot) if given is None else self.given_position(given, slot) % 2**32

    def given_position(self, positions, slot):
        return int(positions[self.row])

    def penalize(self, logits, slot):
        self.is_finite = logits > -np.inf
        return super().penalize(logits, slot)

    def allowed(self, slot, grammar):
        allowed = self.unbanned(slot, grammar)
        if self.config.min_tokens_yields and self.nothing_is_left(allowed):
            return self.lifted(slot, grammar)
        return allowed

    def unbanned(self, slot, grammar):
        return super().allowed(slot, grammar)

    def nothing_is_left(self, allowed):
        return not (allowed & self.is_finite).any()

    def lifted(self, slot, grammar):
        grown = copy.copy(slot)
        grown.output_length = slot.settings.min_tokens
        return self.unbanned(grown, grammar)

    def kept(self, logits, bitmask):
        adjusted = self.apply_penalties(logits, bitmask)
        flags = np.zeros((len(logits), -(-self.config.vocab_size // 32) * 32), bool)
        for row, slot in self.active():
            with np.errstate(all="ignore"):
                flags[row, self.kept_tokens(self.read(adjusted[row]), slot.settings)] = True
        return torch.from_numpy(np.packbits(flags, axis=1, bitorder="little").view("<i4"))

    def kept_tokens(self, logits, settings):
        ranking = self.ranking(logits)
        if not len(ranking) or settings.greedy or logits[ranking[0]] == np.inf:
            return ranking[:1]
        return self.truncate(ranking, self.log_weights(logits[ranking], settings.temperature), settings)

    def distribution(self, logits, settings):
        p, kept = np.zeros(len(logits)), self.kept_tokens(logits, settings)
        p[kept] = np.exp(self.log_weights(logits[kept], settings.temperature)) if len(kept) > 1 else 1
        return p / max(p.sum(), 1)

    def propose_with_probs(self, logits, pending, bitmask, probs):
        if pending is not None:
            return self.after_pending(pending, lambda: self.propose_with_probs(logits, None, bitmask, probs))
        adjusted, real = self.apply_penalties(logits, bitmask), probs[:, : self.config.vocab_size].zero_()
        for row, slot in self.active():
            with np.errstate(all="ignore"):
                real[row] = torch.from_numpy(self.proposed_from(self.read(adjusted[row]), slot.settings))
        return self.sample(adjusted, logits)

    def proposed_from(self, logits, settings):
        return self.distribution(logits, settings)

    def judge_drafts(self, logits, bitmask, drafts, probs):
        adjusted, rejected = self.apply_penalties(logits, bitmask), torch.zeros(len(logits), dtype=torch.bool)
        result, numbers = self.sample(adjusted, logits), {id(slot): each for each, slot in self.slots.items()}
        for row, slot in self.active():
            self.row, draft, values = row, int(drafts[row]), self.read(adjusted[row])
            with np.errstate(all="ignore"):
                p, q = self.distribution(values, slot.settings), self.q(probs, row, numbers[id(slot)])
                if q is None or not p.any() or not 0 <= draft < len(p) or not self.is_sampled(q, draft):
                    continue
                rejected[row] = bool(
                    uniform_of_hash(self.hashes(slot, self.coin_id(draft))) * q[draft] >= p[draft]
                )
                if not rejected[row]:
                    result.tokens[row] = draft
                elif len(ids := np.flatnonzero(self.residual(p, q) > 0)):
                    noise = self.noise(self.hashes(slot, self.residual_ids(ids)))
                    result.tokens[row] = int(ids[(np.log(self.residual(p, q)[ids]) + noise).argmax()])
                kept, raw = self.kept_tokens(values, slot.settings), without_nan(self.read(logits[row]))
                if slot.settings.greedy:
                    continue
                if slot.settings.logprobs is not None and self.config.processed_logprobs:
                    self.report(result, row, values, kept, slot.settings.temperature, slot.settings.logprobs)
                elif slot.settings.logprobs is not None:
                    self.report(result, row, raw, self.ranking(raw), 1.0, slot.settings.logprobs)
        return result, rejected

    def q(self, probs, row, slot_number):
        entry = slot_number if probs.by_slot else row
        if entry >= len(probs.values):
            return None
        values = self.read(probs.values[entry])
        if probs.temperature is None:
            return values
        temperature = float(torch.as_tensor(probs.temperature).expand(len(probs.values))[entry])
        weights = np.exp(self.log_weights(values, temperature))
        return weights / weights.sum() if 9.9999e-6 < temperature < np.inf else None

    def is_sampled(self, q, draft):
        return ((q >= 0) & (q <= 1)).all() and q[draft] > 0

    def coin_id(self, draft):
        return 2**20

    def residual(self, p, q):
        return p - q

    def residual_ids(self, ids):
        return ids + 2**21

    def draw(self, logits, params, bitmask):
        result = self.idle_result(len(logits))
        self.row_selection = self.row_selection._replace(positions=params.positions)
        for row, (seed, settings) in enumerate(self.rows_to_draw(params)):
            raw = self.read(logits[row])
            values = without_nan(raw)
            if bitmask is not None:
                values = np.where(unpacked(bitmask[row].numpy(), len(raw)), values, -np.inf)
            result.status[row] = Status.INVALID if settings is None else self.status(values, raw)
            if result.status[row] <= Status.NAN:
                slot = Slot(seed, 0, 0, None, None, [])
                slot.settings = settings
                with np.errstate(all="ignore"):
                    self.sample_row(result, row, values, raw, slot)
        return result

    def rows_to_draw(self, params):
        return params.read(self.config)

    def score(self, logits, tokens, temperature, bitmask, top):
        rows, size = len(logits), self.config.vocab_size
        result = ScoreResult(
            logprobs=torch.full(tokens.shape, -np.inf),
            ranks=torch.zeros(tokens.shape, dtype=torch.int32),
            top_ids=torch.full((rows, top), -1),
            top_logprobs=torch.full((rows, top), -np.inf),
            entropy=torch.zeros(rows),
            status=torch.zeros(rows, dtype=torch.int32),
        )
        for row, own in enumerate(torch.as_tensor(temperature).expand(rows).tolist()):
            raw = self.read(logits[row])
            values = without_nan(raw)
            if bitmask is not None:
                values = np.where(unpacked(bitmask[row].numpy(), size), values, -np.inf)
            result.status[row] = self.status(values, raw)
            if result.status[row] != Status.EMPTY:
                self.score_row(result, row, values, tokens[row], own if 9.9999e-6 < own < np.inf else 1.0)
        return result

    def score_row(self, result, row, logits, tokens, temperature):
        ranking, logprobs = self.ranking(logits), np.zeros(1)
        if logits[ranking[0]] == np.inf:
            ranking = ranking[:1]
        else:
            log_weights = self.log_weights(logits[ranking], temperature)
            logprobs = log_weights - np.log(np.exp(log_weights).sum())
        reported, listed = torch.from_numpy(logprobs).float(), min(len(ranking), result.top_ids.shape[1])
        result.top_ids[row, :listed] = torch.from_numpy(ranking[:listed])
        result.top_logprobs[row, :listed] = reported[:listed]
        result.entropy[row] = self.entropy(logprobs)
        for index in np.ndindex(*tokens.shape):
            for place in np.flatnonzero(ranking == self.scored_id(int(tokens[index]))):
                result.logprobs[row][index] = reported[place]
                result.ranks[row][index] = self.rank(logits[ranking], place)

    def scored_id(self, token):
        return token

    def rank(self, descending, place):
        return int(place) + 1

    def entropy(self, logprobs):
        return float(-(np.exp(logprobs) * logprobs).sum())
