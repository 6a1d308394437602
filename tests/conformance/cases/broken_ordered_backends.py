"""The sound backend with an ordered history and thinking, and backends with one fault each in those.

test_suite_bites.py requires both a quick case and the fuzzing to catch every one in `BROKEN_IN_ORDER`.
"""

import dataclasses

import numpy as np
from broken_base import unpacked
from broken_engine_base import SoundEngineBackend

_OFFERED = SoundEngineBackend.capabilities


class SoundOrderedBackend(SoundEngineBackend):
    """It keeps each whole history in a list, and searches that anew for every row."""

    capabilities = dataclasses.replace(_OFFERED, features=(*_OFFERED.features, "ordered_history", "thinking"))

    def admit(self, history):
        slot = super().admit(history)
        slot.prompt = self.ids(history.prompt).tolist()
        return slot

    def tokens(self, slot):
        """A placeholder is None."""
        return [each if 0 <= each < self.config.vocab_size else None for each in slot.prompt + slot.tail]

    def window(self, slot, size):
        return self.tokens(slot)[-size:]

    def listed(self, bitset):
        return set() if bitset is None else set(np.flatnonzero(unpacked(bitset, self.config.vocab_size)))

    def repeats(self, window, breakers=()):
        """Each token of the window, with how many before it are the same as the window's last."""
        for place, token in enumerate(window):
            length = 0
            while length < self.longest(place, window) and self.matches(
                window[place - 1 - length], window[-1 - length], breakers
            ):
                length += 1
            if token is not None:
                yield token, length

    def longest(self, place, window):
        return min(place, 128)

    def matches(self, earlier, later, breakers):
        return earlier == later and later is not None and later not in breakers

    def penalize(self, logits, slot):
        logits = super().penalize(logits, slot)
        return np.where(np.isinf(logits), logits, self.lowered(logits, self.dry_losses(slot)))

    def lowered(self, logits, losses):
        return self.saturate(logits - losses)

    def dry_losses(self, slot):
        losses, dry = np.zeros(self.config.vocab_size), slot.settings.dry
        if dry is not None:
            breakers, table = self.listed(dry.breakers), dry.losses
            for token, length in self.repeats(self.window(slot, dry.window), breakers):
                if not self.is_spared(token, breakers):
                    losses[token] = self.combined(losses[token], table[length])
        return losses

    def is_spared(self, token, breakers):
        return token in breakers

    def combined(self, one, other):
        return max(one, other)

    def unbanned(self, slot, grammar):
        allowed = super().unbanned(slot, grammar)
        if (ban := slot.settings.ngram_ban) is not None:
            allowed[
                self.repeated_ngrams(self.window(slot, ban.window), ban.size, self.listed(ban.exempt))
            ] = False
        return allowed

    def repeated_ngrams(self, window, size, exempt):
        return [token for token, length in self.repeats(window) if length >= size - 1 and token not in exempt]

    def apply_penalties(self, logits, bitmask):
        adjusted = super().apply_penalties(logits, bitmask)
        for row, slot in self.active():
            budget = slot.settings.thinking_budget
            if (
                budget is not None
                and (thought := self.thought(slot)) is not None
                and self.is_spent(thought, budget)
            ):
                self.force(adjusted[row], self.next_of_forced_end(thought))
        return adjusted

    def thought(self, slot):
        tokens, markers = self.tokens_with_markers(slot), self.config.thinking
        start, end = (self.end_of_last(tokens, list(each), slot) for each in (markers.start, markers.end))
        return tokens[start:] if start > end else None

    def tokens_with_markers(self, slot):
        return self.tokens(slot)

    def end_of_last(self, tokens, marker, slot):
        ends = range(len(tokens), len(marker) - 1, -1)
        return next((end for end in ends if self.is_marker(tokens, end, marker, slot)), 0)

    def is_marker(self, tokens, end, marker, slot):
        return tokens[end - len(marker) : end] == marker

    def is_spent(self, thought, budget):
        return len(thought) >= budget

    def next_of_forced_end(self, thought):
        forced = list(self.config.thinking.forced_end)
        return forced[max((j for j in range(1, len(forced)) if thought[-j:] == forced[:j]), default=0)]

    def force(self, row, token):
        row[:], row[token] = -np.inf, 0.0


class _BlindToDrafts:
    """The history is searched once for each verification, and not at each of its places."""

    def verify_drafts(self, logits, drafts, bitmask):
        for slot in self.slots.values():
            slot.searched = len(self.tokens(slot))
        result = super().verify_drafts(logits, drafts, bitmask)
        for slot in self.slots.values():
            del slot.searched
        return result


class _Repeats(SoundOrderedBackend):
    feature = "ordered_history"


class WindowIsOneTooLong(_Repeats):
    def window(self, slot, size):
        return super().window(slot, size + 1)


class EveryWindowIsEmpty(_Repeats):
    def window(self, slot, size):
        return []


class WindowLacksThePrompt(_Repeats):
    def window(self, slot, size):
        return self.tokens(slot)[slot.prompt_length :][-size:]


class EveryWindowIsTheSamplers(_Repeats):
    def window(self, slot, size):
        return super().window(slot, self.config.history_window)


class WindowSkipsPlaceholders(_Repeats):
    def window(self, slot, size):
        return [token for token in self.tokens(slot) if token is not None][-size:]


class WindowLacksTheDrafts(_BlindToDrafts, _Repeats):
    def window(self, slot, size):
        return self.tokens(slot)[: getattr(slot, "searched", None)][-size:]


class RepeatsMayNotOverlap(_Repeats):
    def longest(self, place, window):
        return min(super().longest(place, window), len(window) - place)


class RepeatsEndAt64(_Repeats):
    def longest(self, place, window):
        return min(place, 64)


class BreakersEndNoRepeat(_Repeats):
    def matches(self, earlier, later, breakers):
        return super().matches(earlier, later, ())


class BreakersArePenalized(_Repeats):
    def is_spared(self, token, breakers):
        return False


class DryAddsUpEveryRepeat(_Repeats):
    def combined(self, one, other):
        return one + other


class DryKeepsTheLatestRepeat(_Repeats):
    def combined(self, one, other):
        return other or one


class DryOverflows(_Repeats):
    def lowered(self, logits, losses):
        return logits - losses


class DryComesFirst(_Repeats):
    def penalize(self, logits, slot):
        lowered = np.where(np.isinf(logits), logits, self.lowered(logits, self.dry_losses(slot)))
        return SoundEngineBackend.penalize(self, lowered, slot)


class ExemptTokensMatchNothing(_Repeats):
    def repeated_ngrams(self, window, size, exempt):
        return super().repeated_ngrams([None if each in exempt else each for each in window], size, exempt)


class UnigramsAreNotBanned(_Repeats):
    def repeated_ngrams(self, window, size, exempt):
        return super().repeated_ngrams(window, max(size, 2), exempt)


class YieldingLiftsNgramBans(_Repeats):
    def lifted(self, slot, grammar):
        allowed = super().lifted(slot, grammar)
        if slot.settings.ngram_ban is not None:
            allowed[slot.settings.stop_ids] |= slot.output_length < slot.settings.min_tokens
        return allowed


class BadWordsSeeOnlyTheWindow(_Repeats):
    def configure(self, index, settings):
        room = max(self.config.history_window, self.config.max_bad_word_length)
        words = tuple(word for word in settings.bad_words if len(word) <= room)
        super().configure(index, dataclasses.replace(settings, bad_words=words))


class _Thinking(SoundOrderedBackend):
    feature = "thinking"


class BudgetIsOneTooLarge(_Thinking):
    def is_spent(self, thought, budget):
        return len(thought) > budget


class MarkersAreSoughtInTheWindow(_Thinking):
    def tokens_with_markers(self, slot):
        return self.window(slot, self.config.history_window)


class DraftsHoldNoMarkers(_BlindToDrafts, _Thinking):
    def is_marker(self, tokens, end, marker, slot):
        return end <= getattr(slot, "searched", end) and super().is_marker(tokens, end, marker, slot)


class MarkersCannotStraddleThePrompt(_Thinking):
    def is_marker(self, tokens, end, marker, slot):
        straddles = end - len(marker) < slot.prompt_length < end
        return not straddles and super().is_marker(tokens, end, marker, slot)


class AMarkersLastTokenIsEnough(_Thinking):
    def is_marker(self, tokens, end, marker, slot):
        return tokens[end - 1] == marker[-1]


class PlaceholdersAreFreeOfCharge(_Thinking):
    def is_spent(self, thought, budget):
        return len(thought) - thought.count(None) >= budget


class ForcedEndFollowsTheCount(_Thinking):
    """It takes the tokens past the budget for the beginning of the forced end, without a look at them."""

    def is_spent(self, thought, budget):
        self.excess = len(thought) - budget
        return self.excess >= 0

    def next_of_forced_end(self, thought):
        forced = self.config.thinking.forced_end
        return forced[self.excess % len(forced)]


class BansBeatAForcedToken(_Thinking):
    def force(self, row, token):
        is_banned = bool(row[token] == -np.inf)
        super().force(row, token)
        row[token] = -np.inf if is_banned else 0.0


class ForcingIsALargeLogit(_Thinking):
    def force(self, row, token):
        row[token] = 1e9


class UndoLeavesAThoughtClosed(_Thinking):
    def accumulate_counts(self, tokens, status=None, undo=False):
        for _, slot in self.active():
            slot.was_closed = undo and self.config.thinking is not None and self.thought(slot) is None
        super().accumulate_counts(tokens, status, undo)

    def thought(self, slot):
        return None if getattr(slot, "was_closed", False) else super().thought(slot)


BROKEN_IN_ORDER = {
    name: backend
    for name, backend in list(globals().items())
    if name[0] != "_" and hasattr(backend, "feature")
}
