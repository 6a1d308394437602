"""Runs a model on a batch that rows join and leave, over one key-value cache."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..terminal import FAILURE, CommandError, is_lack_of_memory
from .model import summary_of

_ATTENTION_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}


def position_switches(network: Any) -> set[int]:
    """The lengths past which a model switches to another encoding of positions. Most models have none.

    A model goes by the batch's longest row, so one row that passes such a length changes all rows' logits.
    """
    config = network.config.get_text_config().to_dict()
    switches = set(_longrope_switches(config, config))
    if config.get("attn_temperature_tuning"):  # Llama 4 scales its queries by the width of the cache.
        switches.add(config["floor_scale"] - 1)
    return switches


def _longrope_switches(settings: dict[str, Any], config: dict[str, Any]) -> Iterator[int]:
    """The lengths at which LongRoPE switches, from anywhere in a config.

    Versions of transformers keep the length in different places, and each kind of layer may have its own.
    """
    if "long_factor" in settings or "long_mscale" in settings:
        lengths = [each.get("original_max_position_embeddings") for each in (settings, config)]
        yield from filter(None, lengths)
    for value in settings.values():
        if isinstance(value, dict):
            yield from _longrope_switches(value, config)


class ModelBatch:
    """Rows are padded on the left, so that all of them write their next token to the cache's last column.

    A row that may grow past one of the model's `position_switches` must be the only row.
    """

    _CANNOT_SHARE = "cannot run in a padded batch: pass --batch-size 1"

    def __init__(self, network: Any, max_rows: int) -> None:
        self._network = network
        self._forward_arguments = inspect.signature(network.forward).parameters.keys()
        # transformers renamed this argument in its fifth version.
        names = [name for name in ("cache", "past_key_values") if name in self._forward_arguments]
        if not names:
            raise CommandError(f"{type(network).__name__} takes no standard cache; try a newer transformers")
        self._cache_name = names[0]
        self._shared = max_rows > 1
        self._cache: Any = None
        self._rows: list[list[int]] = []
        self.position_switches = position_switches(network)
        if self._shared and not self._can_share_cache():
            raise CommandError(f"{type(network).__name__} {self._CANNOT_SHARE}")

    def admit(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """Add a row for each prompt, and return their logits. Each runs alone, so no work goes on padding."""
        outputs = [self._forward([prompt], [len(prompt)], self._new_cache()) for prompt in prompts]
        caches = ([self._cache] if self._rows else []) + [cache for _, cache in outputs]
        self._rows += map(list, prompts)
        self._cache = caches[0]
        if len(caches) > 1:
            width = max(map(len, self._rows))
            _rewrite_cache(caches, lambda parts: torch.cat([_pad_left(part, width) for part in parts]))
        return torch.cat([logits[:, -1] for logits, _ in outputs])

    def advance(self, tokens: Sequence[int]) -> torch.Tensor:
        """Append a token to each row, and return the logits that follow."""
        for row, token in zip(self._rows, tokens, strict=True):
            row.append(token)
        lengths = [len(row) for row in self._rows]
        if max(lengths) - 1 in self.position_switches:
            # The cached keys have the encoding from before the switch, so the rows are run afresh.
            rows, self._rows = self._rows, []
            return self.admit(rows)
        logits, self._cache = self._forward([[token] for token in tokens], lengths, self._cache)
        return logits[:, -1]

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that only they used."""
        if len(rows) == len(self._rows):
            return
        self._rows = [self._rows[row] for row in rows]
        if rows:
            width = max(map(len, self._rows))
            _rewrite_cache([self._cache], lambda parts: parts[0][rows, :, -width:])
        else:
            self._cache = None

    def _can_share_cache(self) -> bool:
        """Whether rows can be padded to share one cache.

        A recurrent state cannot be padded, and a model that takes no position ids would count the padding.
        """
        _, cache = self._forward([[0]], [1], None)
        return (
            "position_ids" in self._forward_arguments
            and type(cache).__name__ == "DynamicCache"
            and {type(layer).__name__ for layer in cache.layers} <= _ATTENTION_LAYERS
            # RoBERTa and its kin start their positions after the padding id, and not at 0.
            and not any(
                hasattr(each, "create_position_ids_from_inputs_embeds") for each in self._network.modules()
            )
        )

    def _new_cache(self) -> Any:
        if not self._shared:
            return None  # The model makes its own.
        from transformers import DynamicCache

        # Made without a config, it keeps every column even under a sliding window, so rows line up.
        return DynamicCache()

    @torch.no_grad()
    def _forward(
        self, tokens: Sequence[Sequence[int]], lengths: list[int], cache: Any, kept: int = 1
    ) -> tuple[torch.Tensor, Any]:
        """Run the new `tokens` of each row. Returns the logits after the last `kept` of them, and the cache.

        `lengths` has each row's whole length, the new tokens included.
        """
        inputs = torch.tensor(tokens, device=self._network.device)
        width = max(lengths)
        columns = torch.arange(-width, 0, device=inputs.device)
        positions = columns + torch.tensor(lengths, device=inputs.device)[:, None]  # Negative in the padding.
        wanted: dict[str, Any] = {"logits_to_keep": kept}
        if cache is not None:  # Some models of transformers 4 do not work this out themselves.
            wanted["cache_position"] = columns[-inputs.shape[1] :] + width
        if self._shared:
            wanted["attention_mask"] = (positions >= 0).long()
            wanted["position_ids"] = positions[:, -inputs.shape[1] :]
        options = {name: value for name, value in wanted.items() if name in self._forward_arguments}
        try:
            output = self._network(input_ids=inputs, use_cache=True, **{self._cache_name: cache}, **options)
        except Exception as error:  # A model that wants other inputs than these raises what it likes.
            if is_lack_of_memory(error):
                raise
            problem = f"{type(self._network).__name__} fails at {width:,} tokens: {summary_of(error)}"
            raise CommandError(problem, status=FAILURE) from None
        if output.get(self._cache_name) is None:
            raise CommandError(f"{type(self._network).__name__} keeps no cache, which this command needs")
        return output.logits[:, -kept:], output[self._cache_name]


class ModelRow(ModelBatch):
    """One row, whose cache can take back rejected drafts."""

    _CANNOT_SHARE = "cannot take back rejected drafts: leave out --draft-model"

    def __init__(self, network: Any) -> None:
        # Asking for two rows gets the plain kind of cache that rows can share, which can also be cut short.
        super().__init__(network, max_rows=2)
        self._tokens: list[int] = []

    def logits(self, tokens: list[int], count: int) -> torch.Tensor:
        """The logits after each of the last `count` tokens. A prefix shared with the last call is reused."""
        pairs = zip(self._tokens, tokens[:-count], strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if any((len(self._tokens) > switch) != (len(tokens) > switch) for switch in self.position_switches):
            same = 0
        if same:
            _rewrite_cache([self._cache], lambda parts: parts[0][:, :, :same])
        else:
            self._cache = self._new_cache()
        logits, self._cache = self._forward([tokens[same:]], [len(tokens)], self._cache, count)
        self._tokens = tokens
        return logits[0]

    def trial_logits(self) -> torch.Tensor:
        """One row, of the type and the layout that `logits` gives. The cache stays as it is."""
        return self._forward([[0]], [1], self._new_cache())[0][0]


def _rewrite_cache(caches: Sequence[Any], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> None:
    """Replace each tensor of the first cache with `combine` of the matching tensors of all `caches`.

    The tensors are `[rows, heads, columns, size]`.
    """
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        if layers[0].keys is not None:  # A layer may read another's keys and have none.
            layers[0].keys = combine([layer.keys for layer in layers])
            layers[0].values = combine([layer.values for layer in layers])


def _pad_left(states: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(states, (0, 0, width - states.shape[-2], 0))
