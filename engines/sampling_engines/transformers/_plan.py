"""Divides the logits processors that `generate` made between the sampler and transformers.

`generate` lists penalties, bans and the caller's processors first, then the filters (temperature, top-k and
so on), and last a watermark. There are two ways to run that list:

- Fused: the sampler applies the repetition penalty and the filters itself. That is possible only if every
  processor comes from the generation config, and is either a ban or one that the sampler has.
- Otherwise transformers runs the whole list, and the sampler adds only what `sampling_params` asks for.

Either way the config's bans stay with transformers, because its bad words may begin in the prompt, there
may be any number of them, and its n-grams take in the padding.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ._params import Row, end_ids

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The filters that the sampler has. An option, its field and its processor's attribute share one name.
_OUR_FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_FILTER_OPTIONS = (*_OUR_FILTERS.values(), "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_NO_FILTERS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_GREEDY_BELOW = 1e-5
# What `generate` puts ahead of the repetition penalty, and so ahead of the sampler's own adjustments.
_BEFORE_PENALTIES = {
    "UnbatchedClassifierFreeGuidanceLogitsProcessor": "guidance_scale",
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A step runs `before`, the sampler's adjustments, `after` if there is one, and the sampler's draw."""

    rows: list[Row]
    end_ids: list[int]
    before: Processor
    after: Processor | None


def make_plan(
    model: Any, processors: Sequence[Any], config: Any, rows: list[Row], mask: torch.Tensor
) -> Plan:
    """Decide who runs each processor. `mask` is true at the prompts' tokens, and false at their padding."""
    import transformers

    @functools.cache
    def build_filters(**options: Any) -> tuple[Any, ...]:
        alone = transformers.GenerationConfig(do_sample=True, **options)
        return tuple(transformers.GenerationMixin._get_logits_processor(model, alone, device=mask.device))

    options = {name: getattr(config, name, None) for name in _FILTER_OPTIONS}
    parts = _split_at_filters(processors, build_filters(**options) if config.do_sample else (), config)
    if parts is None:
        # A caller's wrapper has changed the filters, so they are treated like any processor of the caller's.
        parts, options = (list(processors), []), dict.fromkeys(options)
    before_filters, after_filters = parts
    filters = [
        build_filters(**options | _given_filters(row)) if _samples(row, config) else None for row in rows
    ]
    names = [_option_of(processor, config, mask.shape[1]) for processor in before_filters]
    fused = (
        all(names)
        # With this ban the filters are transformers', whose ties at the cut a seed's tokens depend on.
        and "no_repeat_ngram_size" not in names
        and not (config.return_dict_in_generate and config.output_scores)
        and len({type(processor) for processor in before_filters}) == len(before_filters)
        and all(_counts_our_prompts(processor, mask) for processor in before_filters)
        and all(type(each).__name__ in _OUR_FILTERS for row in filters for each in row or ())
        and all(type(processor) is transformers.LogitNormalization for processor in after_filters)
    )

    # These are the config's options that the sampler may have to take over from transformers.
    configured: dict[str, Any] = {}
    if "repetition_penalty" in names:
        configured["repetition_penalty"] = config.repetition_penalty
    if "min_tokens" in names or not end_ids(config):
        configured["min_tokens"] = max(config.min_new_tokens or 0, (config.min_length or 0) - mask.shape[1])
    rows = [_for_sampler(row, own, configured, fused) for row, own in zip(rows, filters, strict=True)]
    # These stay with transformers. A processor skips the rows for which the sampler has its option.
    stages = [
        _keeping_rows(processor, [index for index, row in enumerate(rows) if name not in row.given], mask)
        for processor, name in zip(before_filters, names, strict=True)
    ]
    if not fused:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for index, own in enumerate(filters):
            groups.setdefault(own or (), []).append(index)
        stages += [_run_on_rows(_chain(own), members, mask) for own, members in groups.items() if own]
        stages += after_filters
    # Where the sampler adjusts nothing, or only bans are left to transformers, their order cannot matter.
    if fused or all(row.given <= {"seed", *_NO_FILTERS} for row in rows):
        return Plan(rows, end_ids(config), _chain(stages), None)
    kinds = [kind for kind, option in _BEFORE_PENALTIES.items() if getattr(config, option) not in (None, 1)]
    leading = next(
        (at for at, each in enumerate(before_filters) if type(each).__name__ not in kinds),
        len(before_filters),
    )
    return Plan(rows, end_ids(config), _chain(stages[:leading]), _chain(stages[leading:]))


def _split_at_filters(
    processors: Sequence[Any], filters: Sequence[Any], config: Any
) -> tuple[list[Any], list[Any]] | None:
    """The processors before and after the config's filters, or None if those are not in the list.

    The search runs from the end, because the caller may have passed equal filters, which come earlier.
    """
    wanted = [(type(each), vars(each)) for each in filters]
    listed = [(type(each), getattr(each, "__dict__", None)) for each in processors]
    last = (config.watermarking_config is not None) + (config.renormalize_logits is True)
    for start in reversed(range(len(listed) - last - len(wanted) + 1)):
        if listed[start : start + len(wanted)] == wanted:
            return list(processors[:start]), list(processors[start + len(wanted) :])
    return None


def _option_of(processor: Any, config: Any, width: int) -> str | None:
    """The option for which the config made this processor, if `sampling_params` can replace it."""
    import transformers

    kind, ends = type(processor), end_ids(config)
    if kind is transformers.RepetitionPenaltyLogitsProcessor:
        # `generate` sets prompt_ignore_length to None or a tensor, so an int marks a caller's processor.
        if isinstance(processor.prompt_ignore_length, int):
            return None
        return "repetition_penalty" if processor.penalty == config.repetition_penalty else None
    if kind is transformers.NoBadWordsLogitsProcessor:
        return "bad_words" if processor.bad_word_ids == config.bad_words_ids else None
    if kind is transformers.NoRepeatNGramLogitsProcessor:
        return "no_repeat_ngram_size" if processor.ngram_size == config.no_repeat_ngram_size else None
    if kind is transformers.SuppressTokensLogitsProcessor and config.suppress_tokens is not None:
        from_config = processor.suppress_tokens.tolist() == list(config.suppress_tokens)
        return "suppress_tokens" if from_config else None
    if kind is transformers.MinLengthLogitsProcessor:
        from_config = processor.min_length == config.min_length
    elif kind is transformers.MinNewTokensLengthLogitsProcessor:
        lengths = processor.prompt_length_to_skip, processor.min_new_tokens
        from_config = lengths == (width, config.min_new_tokens)
    else:
        return None
    return "min_tokens" if from_config and processor.eos_token_id.tolist() == ends else None


def _counts_our_prompts(processor: Any, mask: torch.Tensor) -> bool:
    """Whether a repetition penalty counts the same tokens as the sampler. True for other processors.

    The sampler never sees the padding, but transformers 4 counts it.
    """
    if not hasattr(processor, "prompt_ignore_length"):
        return True
    ignored = processor.prompt_ignore_length
    first = 0 if ignored is None else ignored.to(mask.device)[:, None]
    return bool((mask == (torch.arange(mask.shape[1], device=mask.device) >= first)).all())


def _samples(row: Row, config: Any) -> bool:
    """False for a greedy row."""
    return bool(row.params.temperature >= _GREEDY_BELOW if "temperature" in row.given else config.do_sample)


def _given_filters(row: Row) -> dict[str, Any]:
    """The row's own filters, as a generation config spells them."""
    values = {name: getattr(row.params, name) for name in _NO_FILTERS if name in row.given}
    return {name: None if value in (_NO_FILTERS[name], -1) else value for name, value in values.items()}


def _for_sampler(row: Row, filters: Sequence[Any] | None, configured: Mapping[str, Any], fused: bool) -> Row:
    """The row with all that the sampler is to do for it. `filters` is None for a greedy row."""
    draw: dict[str, Any] = _NO_FILTERS | {"temperature": 0.0 if filters is None else 1.0}
    for each in filters if fused and filters else ():
        name = _OUR_FILTERS[type(each).__name__]
        draw[name] = getattr(each, name)
    # Whether the sampler must take over each of the config's options for this row.
    needed = {
        # The sampler's other penalties must follow this one.
        "repetition_penalty": fused or row.given & {"frequency_penalty", "presence_penalty"},
        # The config's minimum must hold back the row's own stop ids too.
        "min_tokens": row.stop_ids,
    }
    taken = {name: value for name, value in configured.items() if needed[name] and name not in row.given}
    params = dataclasses.replace(row.params, **draw | taken)
    return Row(params, row.given.union(taken), row.stop_ids)


def _chain(processors: Sequence[Processor]) -> Processor:
    import transformers

    chain: Processor = transformers.LogitsProcessorList(processors)
    return chain


def _keeping_rows(processor: Processor, members: list[int], mask: torch.Tensor) -> Processor:
    """Keep a processor's effect only on `members`. It runs on all rows, as it may have state for each."""
    if len(members) == len(mask):
        return processor
    if not members:
        return lambda input_ids, scores: scores
    index = torch.tensor(members, device=mask.device)
    return lambda input_ids, scores: scores.index_copy(0, index, processor(input_ids, scores)[index])


def _run_on_rows(filters: Processor, members: list[int], mask: torch.Tensor) -> Processor:
    """Run filters only on `members`, so that the cost does not grow with the number of distinct filters."""
    index = torch.tensor(members, device=mask.device)
    return lambda input_ids, scores: scores.index_copy(0, index, filters(input_ids[index], scores[index]))
