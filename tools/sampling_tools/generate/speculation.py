"""Speculative decoding, one completion at a time: a small model proposes, and the sampler verifies."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sampling_core import Request, Sampler, Status, StepResult

from ..terminal import CommandError
from .completion import Completion
from .model import LanguageModel
from .model_batch import ModelRow


class Speculation:
    def __init__(self, model: LanguageModel, draft_model: LanguageModel, most_drafts: int) -> None:
        if model.tokenizer.get_vocab() != draft_model.tokenizer.get_vocab():
            raise CommandError(f"--draft-model: {draft_model.name} has other tokens than {model.name}")
        self._models, self._most_drafts = (model, draft_model), most_drafts
        self._target, self._drafter = ModelRow(model.network), ModelRow(draft_model.network)
        self._proposed = self._accepted = 0

    def warm_up(self, sampler: Sampler, most_tokens: int) -> None:
        """A short completion leaves out some calls, which would then compile in the middle of a later one."""
        most_drafts = min(self._most_drafts, most_tokens - 1)
        logits = sampler.from_torch(self._target.trial_logits()[None])
        draft_logits = sampler.from_torch(self._drafter.trial_logits())
        none, one = (sampler.from_torch(torch.zeros(1, count, dtype=torch.int64)) for count in (0, 1))

        def calls() -> list[StepResult[Any]]:
            proposals = [sampler.propose(draft_logits, pending) for pending in (None, one)[:most_drafts]]
            return [*proposals, sampler.verify(logits, none)]

        sampler.warm_up(calls)

    def run_steps(self, completions: Iterable[Completion], sampler: Sampler) -> Iterator[list[Completion]]:
        """Take each completion to its end in turn, and yield it after each `verify`."""
        for completion in completions:
            while not completion.finish_reason:
                sampler.prepare_step([Request(completion, completion.params, completion.prompt)])
                self._advance(completion, sampler)
                yield [completion]
            sampler.release(completion)

    def summary(self) -> str:
        rate = f" ({self._accepted / self._proposed:.0%})" if self._proposed else ""
        return f"accepted {self._accepted:,} of {self._proposed:,} draft tokens{rate}"

    def _advance(self, completion: Completion, sampler: Sampler) -> None:
        drafts, bitmasks = self._propose(completion, sampler)
        logits = self._target.logits(completion.prompt + completion.tokens + drafts, len(drafts) + 1)
        result = sampler.verify(
            sampler.from_torch(logits[None]),
            sampler.from_torch(torch.tensor([drafts], dtype=torch.int64)),
            sampler.from_torch(torch.stack(bitmasks)[None]) if bitmasks else None,
        ).cpu()
        emitted = result.tokens[0][result.tokens[0] >= 0].tolist()
        self._proposed += len(drafts)
        self._accepted += sum(token == draft for token, draft in zip(emitted, drafts, strict=False))
        # A completion takes one token at a time, so the result is recast with a row for each position.
        # verify gives one status for them all, which goes to the last. An EMPTY position emitted no token,
        # so it gets a row of its own after the tokens.
        status = Status(int(result.status[0]))
        statuses = [Status.OK] * (len(emitted) - (status != Status.EMPTY)) + [status]
        by_place = StepResult(
            status=torch.tensor(statuses),
            **{
                name: getattr(result, name)[0]
                for name in ("tokens", "logprobs", "ranks", "top_ids", "top_logprobs")
            },
        )
        for place in range(len(statuses)):
            if not completion.finish_reason:
                completion.accept(by_place, place)

    def _propose(self, completion: Completion, sampler: Sampler) -> tuple[list[int], list[torch.Tensor]]:
        """The drafts, and under a grammar the bitmask of each position."""
        context, grammar = completion.prompt + completion.tokens, completion.grammar
        limits = [model.context_limit - len(context) for model in self._models if model.context_limit]
        # The target scores all the drafts in one call, so they must not cross a position switch.
        limits += [
            switch - len(context) for switch in self._target.position_switches if switch >= len(context)
        ]
        drafts: list[int] = []
        bitmasks = [grammar.bitmask()] if grammar else []
        for _ in range(min(self._most_drafts, completion.tokens_left - 1, *limits)):
            # The request's own seed and positions give the draft the noise that the target will have.
            proposal = sampler.propose(
                sampler.from_torch(self._drafter.logits(context + drafts, 1)),
                sampler.from_torch(torch.tensor([drafts])) if drafts else None,
                sampler.from_torch(bitmasks[-1][None]) if bitmasks else None,
            ).cpu()
            if proposal.status[0] == Status.EMPTY:
                break
            drafts.append(int(proposal.tokens[0]))
            bitmasks += [grammar.bitmask(drafts)] if grammar else []
        return drafts, bitmasks
