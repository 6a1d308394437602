"""Divides the logits processors that `generate` made between the sampler and transformers.

`generate` lists penalties, bans and the caller's processors first, then the filters (temperature, top-k and
so on), and last a watermark. The sampler fuses the penalty and the filters only if the generation config made
the whole list, and we have all of it. Otherwise transformers runs the list, and the sampler adds what
`sampling_params` asks for. The config's bans always stay with transformers: its bad words may begin in the
prompt, and there may be any number of them.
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
_LEADING = {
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
    """`mask` tells the prompts' tokens from their padding."""
    import transformers

    @functools.cache
    def build_filters(**options: Any) -> tuple[Any, ...]:
        alone = transformers.GenerationConfig(do_sample=True, **options)
        return tuple(transformers.GenerationMixin._get_logits_processor(model, alone, device=mask.device))

    options = {name: getattr(config, name, None) for name in _FILTER_OPTIONS}
    parts = _split(processors, build_filters(**options) if config.do_sample else (), config)
    if parts is None:  # A wrapper has changed the filters, so they are its own and no longer the config's.
        parts, options = (list(processors), []), dict.fromkeys(options)
    head, tail = parts
    filters = [
        build_filters(**options | _given_filters(row)) if _samples(row, config) else None for row in rows
    ]
    names = [_option_of(processor, config, mask.shape[1]) for processor in head]
    fused = (
        all(names)
        and not (config.return_dict_in_generate and config.output_scores)
        and len({type(processor) for processor in head}) == len(head)
        and all(_reads_the_prompts(processor, mask) for processor in head)
        and all(type(each).__name__ in _OUR_FILTERS for row in filters for each in row or ())
        and all(type(processor) is transformers.LogitNormalization for processor in tail)
    )

    configured: dict[str, Any] = {}
    if "repetition_penalty" in names:
        configured["repetition_penalty"] = config.repetition_penalty
    if "min_tokens" in names or not end_ids(config):
        configured["min_tokens"] = max(config.min_new_tokens or 0, (config.min_length or 0) - mask.shape[1])
    rows = [_for_sampler(row, own, configured, fused) for row, own in zip(rows, filters, strict=True)]
    stages = [
        _on_rows(processor, [index for index, row in enumerate(rows) if name not in row.given], mask)
        for processor, name in zip(head, names, strict=True)
    ]
    if not fused:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for index, own in enumerate(filters):
            groups.setdefault(own or (), []).append(index)
        stages += [_on_group(_chain(own), members, mask) for own, members in groups.items() if own]
        stages += tail
    # Where the sampler adjusts nothing, or only bans are left to transformers, their order cannot matter.
    if fused or all(row.given <= {"seed", *_NO_FILTERS} for row in rows):
        return Plan(rows, end_ids(config), _chain(stages), None)
    kinds = [kind for kind, option in _LEADING.items() if getattr(config, option) not in (None, 1)]
    leading = next((at for at, each in enumerate(head) if type(each).__name__ not in kinds), len(head))
    return Plan(rows, end_ids(config), _chain(stages[:leading]), _chain(stages[leading:]))


def _split(
    processors: Sequence[Any], filters: Sequence[Any], config: Any
) -> tuple[list[Any], list[Any]] | None:
    """What comes before and after the config's filters. The caller's own, even if equal, come earlier."""
    wanted = [(type(each), vars(each)) for each in filters]
    listed = [(type(each), getattr(each, "__dict__", None)) for each in processors]
    last = (config.watermarking_config is not None) + (config.renormalize_logits is True)
    for start in reversed(range(len(listed) - last - len(wanted) + 1)):
        if listed[start : start + len(wanted)] == wanted:
            return list(processors[:start]), list(processors[start + len(wanted) :])
    return None


def _option_of(processor: Any, config: Any, width: int) -> str | None:
    """The option that `sampling_params` could replace, if the config made this processor for one."""
    import transformers

    kind, ends = type(processor), end_ids(config)
    if kind is transformers.RepetitionPenaltyLogitsProcessor:
        # `generate` gives no length to ignore, or a tensor of them. Only a caller gives a number.
        made = processor.penalty == config.repetition_penalty
        return "repetition_penalty" if made and not isinstance(processor.prompt_ignore_length, int) else None
    if kind is transformers.NoBadWordsLogitsProcessor:
        return "bad_words" if processor.bad_word_ids == config.bad_words_ids else None
    if kind is transformers.SuppressTokensLogitsProcessor and config.suppress_tokens is not None:
        made = processor.suppress_tokens.tolist() == list(config.suppress_tokens)
        return "suppress_tokens" if made else None
    if kind is transformers.MinLengthLogitsProcessor:
        made = processor.min_length == config.min_length
    elif kind is transformers.MinNewTokensLengthLogitsProcessor:
        made = (processor.prompt_length_to_skip, processor.min_new_tokens) == (width, config.min_new_tokens)
    else:
        return None
    return "min_tokens" if made and processor.eos_token_id.tolist() == ends else None


def _reads_the_prompts(processor: Any, mask: torch.Tensor) -> bool:
    """False for a penalty that counts other tokens than the sampler would, as transformers 4 does padding."""
    if not hasattr(processor, "prompt_ignore_length"):
        return True
    ignored = processor.prompt_ignore_length
    first = 0 if ignored is None else ignored.to(mask.device)[:, None]
    return bool((mask == (torch.arange(mask.shape[1], device=mask.device) >= first)).all())


def _samples(row: Row, config: Any) -> bool:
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


def _on_rows(processor: Processor, members: list[int], mask: torch.Tensor) -> Processor:
    """Keeps a processor's effect on some rows. It sees them all, since it may hold a value for each."""
    if len(members) == len(mask):
        return processor
    if not members:
        return lambda input_ids, scores: scores
    index = torch.tensor(members, device=mask.device)
    return lambda input_ids, scores: scores.index_copy(0, index, processor(input_ids, scores)[index])


def _on_group(filters: Processor, members: list[int], mask: torch.Tensor) -> Processor:
    """Runs filters on some rows alone, so that a batch of many settings costs no more than one of few."""
    index = torch.tensor(members, device=mask.device)
    return lambda input_ids, scores: scores.index_copy(0, index, filters(input_ids[index], scores[index]))
