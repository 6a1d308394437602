"""A flag for each field of SamplingParams. They only parse: SamplingParams does the checking."""

import argparse
import dataclasses
from typing import Any

from sampling_core import InvalidParams, SamplingParams

SHOWN_ALTERNATIVES = 5


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling (with --requests, the defaults for each request)").add_argument
    add("--seed", type=int, metavar="N", help="the same seed gives the same text (default: a random one)")
    add("--temperature", type=float, metavar="X", help="0 is greedy (default: 1)")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens (default: off)")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P (default: 1)")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens already seen")
    add("--frequency-penalty", type=float, metavar="X", help="subtracted each time the output has a token")
    add("--presence-penalty", type=float, metavar="X", help="subtracted once if the output has a token")
    add(
        "--logit-bias",
        type=_biases,
        action="extend",
        metavar="ID=X,...",
        help="add X to a token's logit; -inf bans it",
    )
    add("--allowed-token-ids", type=_ids, action="extend", metavar="ID,...", help="draw only these tokens")
    add("--bad-words", action="append", metavar="TEXT", help="ban this word or phrase; repeat for more")
    add("--stop-token-ids", type=_ids, action="extend", metavar="ID,...", help="stop at these tokens too")
    add("--min-tokens", type=int, metavar="N", help="do not stop before N tokens")
    add("--logprobs", type=int, metavar="N", help="report each token's probability and the N likeliest")
    add("--show-probs", action="store_true", help=f"the same as --logprobs {SHOWN_ALTERNATIVES}")


def sampling_defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    """The sampling flags that were given, as the keys of a request."""
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(SamplingParams)}
    given = {name: value for name, value in flags.items() if value is not None}
    if arguments.show_probs:
        given.setdefault("logprobs", SHOWN_ALTERNATIVES)
    if "logit_bias" in given:
        given["logit_bias"] = dict(arguments.logit_bias)
        if len(given["logit_bias"]) < len(arguments.logit_bias):
            raise InvalidParams("--logit-bias names a token twice")
    return given


def _ids(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected token ids such as 13,198, got {text!r}") from None


def _biases(text: str) -> list[tuple[int, float]]:
    try:
        return [(int(token), float(bias)) for token, bias in (part.split("=") for part in text.split(","))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected pairs such as 13=2.5,198=-inf, got {text!r}") from None
