"""Backends with one fault each, of kinds that samplers are prone to. None knows of any case's input.

To add one, subclass `SoundBackend` here and change one method. `BROKEN` finds it, and test_suite_bites.py
requires the quick profile to catch it.
"""

import contextlib
import dataclasses

import numpy as np
import torch
from broken_base import LARGEST, SoundBackend

from sampling_core import Status


def rounded(values, dtype):
    return torch.tensor(values, dtype=torch.float64).to(dtype).double().numpy()


class PaddingCompetes(SoundBackend):
    def step(self, logits, bitmask, out):
        """The shortcut for plain greedy rows takes the argmax of the whole width."""
        result = self.propose(logits, None, bitmask)
        for row, slot in self.active():
            winner = int(logits[row].nan_to_num(-np.inf).argmax())
            if slot.settings.greedy and result.status[row] == Status.OK and winner >= self.config.vocab_size:
                result.tokens[row] = winner
        if out is not None:
            result.tokens = out.copy_(result.tokens)
        self.accumulate_counts(result.tokens, result.status)
        return result


class IdsIn16Bits(SoundBackend):
    def sample(self, adjusted, raw):
        result = super().sample(adjusted, raw)
        return dataclasses.replace(result, tokens=result.tokens.to(torch.int16).long())


class TiesGoToTheLastShard(SoundBackend):
    def ranking(self, logits):
        alive = np.flatnonzero(logits > -np.inf)
        return alive[np.lexsort((-(alive // 32), -logits[alive]))]


class StreamStandsStill(SoundBackend):
    """The position is set at admission, and never moves on."""

    def admit(self, history):
        slot = super().admit(history)
        slot.position = super().position(slot)
        return slot

    def position(self, slot):
        return slot.position


class EqualSeedsForcedApart(SoundBackend):
    def seed(self, slot):
        holders = [other for _, other in self.active() if other.seed == slot.seed]
        return (slot.seed + [other is slot for other in holders].index(True)) % 2**64


class FirstRowsSeedForAll(SoundBackend):
    def seed(self, slot):
        return self.active()[0][1].seed


class PenaltyRoundsItsNeighbours(SoundBackend):
    """Shifts a row so that its lowest penalty is 0, in float32, and shifts it back."""

    def subtract_counts(self, logits, slot):
        lowered = super().subtract_counts(logits, slot)
        shift = np.float32(min(abs(slot.settings.frequency_penalty) * slot.counts.max(), LARGEST))
        return ((lowered.astype(np.float32) + shift) - shift).astype(np.float64)


class CountsInBfloat16(SoundBackend):
    def counts(self, slot):
        return rounded(slot.counts, torch.bfloat16)


class RepetitionAlwaysDivides(SoundBackend):
    def scale_repeated(self, logits, slot):
        return logits / self.repetition_penalties(slot)


class HistoryStaysInItsRow(SoundBackend):
    def prepare_step(self, plan):
        counts = {row: slot.counts for row, slot in self.active()}
        super().prepare_step(plan)
        for row, slot in self.active():
            if row in counts and plan.slots[row] not in plan.histories:
                slot.counts = counts[row].copy()


class GraphIgnoresNewPenalties(SoundBackend):
    """The penalty kernel is launched only if a request needs it, which a recording decides once."""

    skips_penalties = False

    def penalize(self, logits, slot):
        return self.add_bias(logits, slot) if self.skips_penalties else super().penalize(logits, slot)

    def capture(self, logits, bitmask, out):
        replay = super().capture(logits, bitmask, out)
        settings = [slot.settings for _, slot in self.active()]
        needed = any(s.repetition_penalty != 1 or s.frequency_penalty or s.presence_penalty for s in settings)

        def recorded():
            with _set(self, "skips_penalties", not needed):
                return replay()

        return recorded


class WarmUpIsCounted(SoundBackend):
    def capture(self, logits, bitmask, out):
        self.step(logits, bitmask, None)
        return super().capture(logits, bitmask, out)


class TopKOffMeans32(SoundBackend):
    def top_k(self, settings):
        return settings.top_k or (0 if settings.greedy else 32)


class NanLooksNormal(SoundBackend):
    def status(self, logits, raw):
        status = super().status(logits, raw)
        return Status.OK if status == Status.NAN else status


class AllBannedIsUnflagged(SoundBackend):
    def status(self, logits, raw):
        """Looks for an empty row before the bans."""
        return super().status(raw, raw)


class TinyTemperatureOverflows(SoundBackend):
    def log_weights(self, logits, temperature):
        scaled = logits / temperature
        scaled = np.where(np.isinf(rounded(scaled, torch.float16)), scaled * np.inf, scaled)
        return scaled - scaled.max() if temperature < 1 else super().log_weights(logits, temperature)


class SlotKeepsItsAllowList(SoundBackend):
    """A slot's mask is written only for a request that has one."""

    def __init__(self, config):
        super().__init__(config)
        self.masks = {}

    def prepare_step(self, plan):
        for index in plan.settings.keys() - plan.histories.keys():
            self.masks.pop(index, None)
        super().prepare_step(plan)

    def configure(self, index, settings):
        if settings.allowed is not None:
            self.masks[index] = settings.allowed
        super().configure(index, dataclasses.replace(settings, allowed=self.masks.get(index)))


class LargestHashGivesInfiniteNoise(SoundBackend):
    def noise(self, hashes):
        """Without the cap, u rounds to 1 in float32."""
        u = (hashes.astype(np.float32) + np.float32(0.5)) / np.float32(2**32)
        return np.where(u < 1, super().noise(hashes), np.inf)


class NoiseIsCoarseWhereItWins(SoundBackend):
    def noise(self, hashes):
        """`1 - u` in float32 keeps few of a small u's bits."""
        rest = (1 - (hashes + 0.5) / 2**32).astype(np.float32).clip(2**-24, 1 - 2**-24)
        return -np.log(-np.log(rest.astype(np.float64)))


class VerifyFiltersDifferently(SoundBackend):
    """Its top-p sums the whole vocabulary, rather than what the other filters kept."""

    verifying = False

    def verify(self, logits, drafts, bitmask):
        with _set(self, "verifying", True):
            return super().verify(logits, drafts, bitmask)

    def top_p_size(self, weights, summed, cut):
        return super().top_p_size(weights, len(weights) if self.verifying else summed, cut)


class TopPKeepsOneTooMany(SoundBackend):
    def top_p_size(self, weights, summed, cut):
        return super().top_p_size(weights, summed, cut) + 1


class TopPWithoutItsMargin(SoundBackend):
    def top_p_size(self, weights, summed, cut):
        return super().top_p_size(weights, summed, float(np.float32(cut / (1 - 2**-20))))


class ScoresSwallowTheNoise(SoundBackend):
    def scores(self, logits, noise, settings):
        """The best logit is not subtracted first."""
        return (logits / settings.temperature + noise).astype(np.float32)


class PenaltiesOverflow(SoundBackend):
    def saturate(self, logits):
        return np.where(np.abs(logits) > LARGEST, logits * np.inf, logits)


class DraftsEscapeThePenalties(SoundBackend):
    """Counts are brought up to date once, after the last place."""

    deferred = None

    def verify(self, logits, drafts, bitmask):
        deferred = []
        with _set(self, "deferred", deferred):
            result = super().verify(logits, drafts, bitmask)
        for arguments in deferred:
            self.count(*arguments)
        return result

    def count(self, slot, ids, change):
        if self.deferred is None:
            super().count(slot, ids, change)
        else:
            self.deferred.append((slot, ids, change))


class AcceptedDraftsHaveLogprobZero(SoundBackend):
    def verify(self, logits, drafts, bitmask):
        result = super().verify(logits, drafts, bitmask)
        accepted = (result.tokens[:, :-1] == drafts) & (result.ranks[:, :-1] > 0)
        result.logprobs[:, :-1][accepted] = 0.0
        return result


class FirstRowDecidesGreedy(SoundBackend):
    def greedy(self, slot):
        return slot.settings.greedy or self.active()[0][1].settings.greedy


class _IgnoresASwitch(SoundBackend):
    switch: str

    def __init__(self, config):
        super().__init__(config)
        self.conventions = dataclasses.replace(config.conventions, **{self.switch: False})


class RepetitionAlwaysBeforeCounts(_IgnoresASwitch):
    switch = "repetition_after_counts"


class BiasAlwaysFirst(_IgnoresASwitch):
    switch = "bias_after_penalties"


class MinPAlwaysFirst(_IgnoresASwitch):
    switch = "min_p_after_top_p"


@contextlib.contextmanager
def _set(backend, name, value):
    setattr(backend, name, value)
    try:
        yield
    finally:
        delattr(backend, name)


BROKEN = {
    name: backend
    for name, backend in list(globals().items())
    if name[0] != "_" and isinstance(backend, type) and SoundBackend in backend.__mro__[1:]
}
