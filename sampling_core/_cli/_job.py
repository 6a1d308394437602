"""An order in a model's own tokens, checked against that model and the sampler that will serve it."""

import dataclasses
import secrets
from dataclasses import dataclass

from .._errors import InvalidParams, SamplingError, invalid
from .._params import Request, SamplingParams, fixed_seed
from .._sampler import Sampler
from ._completion import Completion
from ._grammar import Schema
from ._model import LanguageModel
from ._order import Order

_TRIAL = "trial"


@dataclass(frozen=True)
class Job:
    order: Order
    prompt: list[int]
    params: SamplingParams
    """Always with a seed."""
    seed_is_random: bool

    def completions(self, model: LanguageModel, schema: Schema | None) -> list[Completion]:
        forks = self.params.fork(self.order.choices)
        return [Completion(self.order, self.prompt, params, model, schema) for params in forks]


def make_job(order: Order, model: LanguageModel, system: str | None, use_template: bool) -> Job:
    prompt = model.prompt_tokens(order.prompt, system, use_template)
    if not prompt:
        raise InvalidParams("prompt has no tokens in this model's vocabulary")
    if model.context_limit is not None and len(prompt) >= model.context_limit:
        raise InvalidParams(
            f"prompt has {len(prompt)} tokens, which leaves no room in the model's context of "
            f"{model.context_limit}"
        )
    params = order.params(model.end_tokens, model.spellings)
    if (params.logprobs or 0) > model.vocab_size:
        raise invalid("logprobs", params.logprobs, f"at most the vocabulary's size, {model.vocab_size}")
    seed_is_random = fixed_seed(params) is None
    if seed_is_random:
        # The sampler's own 64 bits would be long to type, and rounded by JSON readers that use doubles.
        params = dataclasses.replace(params, seed=secrets.randbits(32))
    return Job(order, prompt, params, seed_is_random)


def try_admission(job: Job, sampler: Sampler) -> None:
    """Raise now whatever the sampler would when the job's turn came."""
    try:
        sampler.prepare_step([Request(_TRIAL, job.params, job.prompt)])
    except SamplingError as error:
        raise type(error)(str(error).removeprefix(f"request {_TRIAL!r}: ")) from None
    sampler.release(_TRIAL)
