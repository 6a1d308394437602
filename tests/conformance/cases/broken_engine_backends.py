"""Backends with one fault each in a feature that engines use. None knows of any case's input.

To add one, subclass the class of its feature and change one method. `BROKEN_FOR_ENGINES` finds it, and
test_suite_bites.py requires both a quick case and the fuzzing to catch it.
"""

import dataclasses

import numpy as np
import torch
from broken_engine_base import SoundEngineBackend


class _Rows(SoundEngineBackend):
    feature = "device_rows"


class RepeatedSlotsAllDraw(_Rows):
    def has_request(self, slots, row):
        return slots[row] in self.slots


class SlotsIn32Bits(_Rows):
    def selected_slots(self):
        return self.row_selection.slots.int().tolist()


class AppendingFollowsThePlan(_Rows):
    """Only the kernels that draw were taught to read the tensor."""

    def accumulate_counts(self, tokens, status=None, undo=False):
        selection, planned = self.row_selection, self.rows
        self.row_selection, self.rows = selection._replace(slots=None), planned[: len(tokens)]
        super().accumulate_counts(tokens, status, undo)
        self.row_selection, self.rows = selection, planned


class _Positions(SoundEngineBackend):
    feature = "positions"


class PositionsSaturate(_Positions):
    def given_position(self, positions, slot):
        return int(positions[self.row].clamp(0, 2**31 - 1))


class VerifyCountsOnFromItsFirstPosition(_Positions):
    def verify(self, logits, drafts, bitmask):
        if (given := self.row_selection.positions) is not None:
            counted = given[:, :1] + torch.arange(given.shape[1])
            self.row_selection = self.row_selection._replace(positions=counted)
        return super().verify(logits, drafts, bitmask)


class _Counts(SoundEngineBackend):
    feature = "device_counts"


class PlaceholdersAreClamped(_Counts):
    def ids(self, tokens):
        return super().ids(tokens).clip(0, self.config.vocab_size - 1)


class PlaceholdersTakeNoPlace(_Counts):
    def ids(self, tokens):
        ids = super().ids(tokens)
        return ids[(ids >= 0) & (ids < self.config.vocab_size)]


class HistoriesIn32Bits(_Counts):
    def ids(self, tokens):
        return super().ids(tokens).astype(np.int32)


class _Yielding(SoundEngineBackend):
    feature = "min_tokens_yields"


class YieldingLooksOnlyAtBans(_Yielding):
    def nothing_is_left(self, allowed):
        return not allowed.any()


class YieldingLiftsEveryBanOnAStopId(_Yielding):
    def lifted(self, slot, grammar):
        allowed = super().lifted(slot, grammar)
        allowed[slot.settings.stop_ids] |= slot.output_length < slot.settings.min_tokens
        return allowed


class _Packed(SoundEngineBackend):
    feature = "verify_packed"


class OffsetsAreClamped(_Packed):
    def verify_drafts(self, logits, drafts, bitmask):
        if drafts.offsets is not None:
            drafts = drafts._replace(offsets=drafts.offsets.clamp(0, len(logits)))
        return super().verify_drafts(logits, drafts, bitmask)


class InputsAreReadAsDrafts(_Packed):
    """A token is compared with its own row's input, as `verify` would, and not with the next row's."""

    def verify_drafts(self, logits, drafts, bitmask):
        if drafts.offsets is not None:
            drafts = drafts._replace(tokens=drafts.tokens.roll(1))
        return super().verify_drafts(logits, drafts, bitmask)


class ReachedCountsWithinTheRequest(_Packed):
    def verify_drafts(self, logits, drafts, bitmask):
        result = super().verify_drafts(logits, drafts, bitmask)
        if drafts.offsets is not None:
            result.reached = torch.where(result.reached < 0, -1, result.reached - drafts.offsets[:-1, None])
        return result


class _Trees(SoundEngineBackend):
    feature = "trees"

    def verify_drafts(self, logits, drafts, bitmask):
        if drafts.parents is not None:
            drafts = drafts._replace(parents=self.parents(drafts.parents))
        return super().verify_drafts(logits, drafts, bitmask)


class TreesAreChains(_Trees):
    def parents(self, given):
        return None


class BadParentsAreTheRoot(_Trees):
    def parents(self, given):
        return given.clamp(min=0)


class _DraftProbs(SoundEngineBackend):
    feature = "draft_probs"


class AcceptanceSharesTheDraftsNoise(_DraftProbs):
    def coin_id(self, draft):
        return draft


class ReplacementSharesTheDraftsNoise(_DraftProbs):
    def residual_ids(self, ids):
        return ids


class ReplacementFollowsTheTarget(_DraftProbs):
    def residual(self, p, q):
        return p


class ImpossibleDraftsAreAccepted(_DraftProbs):
    def is_sampled(self, q, draft):
        return not np.isnan(q).any()


class DistributionsAreNeverBySlot(_DraftProbs):
    def q(self, probs, row, slot_number):
        return super().q(probs, row, row)


class ProposalsReportNoFilter(_DraftProbs):
    def proposed_from(self, logits, settings):
        return self.distribution(logits, dataclasses.replace(settings, top_k=0, top_p_cut=1.0))


class _Draw(SoundEngineBackend):
    feature = "draw"


class DrawnSeedsIn32Bits(_Draw):
    def rows_to_draw(self, params):
        return [(seed % 2**32, settings) for seed, settings in super().rows_to_draw(params)]


class InvalidRowsAreClamped(_Draw):
    def rows_to_draw(self, params):
        return super().rows_to_draw(
            params._replace(top_k=None if params.top_k is None else params.top_k.relu())
        )


class _Kept(SoundEngineBackend):
    feature = "kept"


class KeptIsAThreshold(_Kept):
    """Every token that ties with the last kept one is in the set too."""

    def kept_tokens(self, logits, settings):
        kept = super().kept_tokens(logits, settings)
        return np.flatnonzero(logits >= logits[kept[-1]]) if len(kept) else kept


class GreedyRowsKeepEverything(_Kept):
    def kept_tokens(self, logits, settings):
        is_plain = settings.greedy and not settings.top_k
        return self.ranking(logits) if is_plain else super().kept_tokens(logits, settings)


class _Score(SoundEngineBackend):
    feature = "score"


class TiedTokensShareARank(_Score):
    def rank(self, descending, place):
        return int((descending > descending[place]).sum()) + 1


class ScoredIdsAreClamped(_Score):
    def scored_id(self, token):
        return min(max(token, 0), self.config.vocab_size - 1)


class EntropyInBits(_Score):
    def entropy(self, logprobs):
        return super().entropy(logprobs) / np.log(2)


BROKEN_FOR_ENGINES = {
    name: backend
    for name, backend in list(globals().items())
    if name[0] != "_" and hasattr(backend, "feature")
}
