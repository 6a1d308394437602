"""An order in a model's own tokens, checked against that model and the sampler that will serve it."""

import dataclasses
import secrets
from dataclasses import dataclass

from sampling_core import (
    BackendConfig,
    CapacityError,
    InvalidParams,
    Request,
    Sampler,
    SamplingError,
    SamplingParams,
)

from ..terminal import counted
from ..values import invalid
from .completion import Completion
from .grammar import Grammar
from .model import LanguageModel
from .order import Order, named_as_given

_TRIAL_ID = "trial"


@dataclass(frozen=True)
class Job:
    order: Order
    prompt: list[int]
    params: SamplingParams
    """These always have a seed, so that the result can report it."""
    seed_is_random: bool

    @property
    def history_window(self) -> int:
        """How many tokens the sampler must keep in order for this job. A stage that is on has its window."""
        return max(self.params.dry_window or 1, self.params.no_repeat_ngram_window or 1)

    def completions(self, model: LanguageModel, grammar: Grammar | None) -> list[Completion]:
        forks = self.params.fork(self.order.choices)
        return [Completion(self.order, self.prompt, params, model, grammar) for params in forks]


def make_job(order: Order, model: LanguageModel, system: str | None, use_template: bool) -> Job:
    with named_as_given(order.given_as):
        prompt = _prompt(order, model, system, use_template)
        length = len(prompt) + order.max_tokens
        params = _params(order, model, min(length, model.context_limit or length))
    seed_is_random = params.seed in (None, -1)
    if seed_is_random:
        # The sampler's own 64 bits would be long to type, and rounded by JSON readers that use doubles.
        params = dataclasses.replace(params, seed=secrets.randbits(32))
    return Job(order, prompt, params, seed_is_random)


def try_admission(job: Job, sampler: Sampler) -> None:
    """Admit the job and release it at once, so that the sampler refuses a bad one before any job runs."""
    with named_as_given(job.order.given_as):
        try:
            sampler.prepare_step([Request(_TRIAL_ID, job.params, job.prompt)])
        except SamplingError as error:
            raise type(error)(str(error).removeprefix(f"request {_TRIAL_ID!r}: ")) from None
    sampler.release(_TRIAL_ID)


def _prompt(order: Order, model: LanguageModel, system: str | None, use_template: bool) -> list[int]:
    prompt = model.prompt_tokens(order.prompt, system, use_template)
    field = "messages" if isinstance(order.prompt, list) else "prompt"
    if not prompt:
        raise InvalidParams(f"{field} has no tokens in this model's vocabulary")
    if model.context_limit is not None and len(prompt) >= model.context_limit:
        raise InvalidParams(
            f"{field} comes to {len(prompt)} tokens as the model would read it, which leaves no room in the "
            f"model's context of {model.context_limit}"
        )
    return prompt


def _params(order: Order, model: LanguageModel, length: int) -> SamplingParams:
    """The order's parameters in the model's tokens, for a text of at most `length` tokens.

    Bad words get two spellings, and stop ids gain the model's end tokens. The sampler's errors would count
    those longer lists, so the limits are checked here, in terms of what the user wrote.
    """
    params = order.params(model.end_tokens, model.spellings, length, lambda: model.token_texts)
    if params.dry_multiplier and params.dry_window is None:
        params = dataclasses.replace(params, dry_window=length)
    for field in ("dry_window", "no_repeat_ngram_window"):
        if (window := getattr(params, field) or 0) > BackendConfig.max_history_window:
            raise CapacityError(
                f"{field} would have {window} tokens, and the limit is {BackendConfig.max_history_window}: "
                "give a shorter one, or lower max_tokens"
            )
    if (params.logprobs or 0) > model.vocab_size:
        raise invalid("logprobs", params.logprobs, f"at most the vocabulary's size, {model.vocab_size}")
    words = order.sampling.get("bad_words") or ()
    distinct, has_texts = set(params.bad_words or ()), any(isinstance(word, str) for word in words)
    if has_texts and len(distinct) > BackendConfig.max_bad_words:
        raise CapacityError(
            f"bad_words has {len(words)} words, and there is room for {BackendConfig.max_bad_words // 2} "
            "texts, since each is banned with and without a space before it"
        )
    if has_texts and (total := sum(map(len, distinct))) > BackendConfig.max_bad_word_tokens:
        raise CapacityError(
            f"bad_words comes to {total} tokens, since each text is banned with and without a space before "
            f"it, and the limit is {BackendConfig.max_bad_word_tokens}"
        )
    if (last := max(order.stop_ids, default=0)) >= model.vocab_size:
        raise invalid("stop_token_ids", last, f"token ids from 0 to {model.vocab_size - 1}")
    # The sampler needs stop ids only for min_tokens. Without it, leaving them out lifts their limit.
    if not params.min_tokens:
        return dataclasses.replace(params, stop_token_ids=None)
    if len(set(params.stop_token_ids or ())) > BackendConfig.max_stop_ids:
        raise CapacityError(
            f"stop_token_ids has {len(order.stop_ids)} ids, and min_tokens can hold back "
            f"{BackendConfig.max_stop_ids - len(model.end_tokens)} beside the model's "
            f"{counted(len(model.end_tokens), 'end token')}"
        )
    return params
