"""A flag for each field of SamplingParams. They only parse: SamplingParams does the checking."""

import argparse
import dataclasses
import re
from typing import Any

from sampling_core import InvalidParams, SamplingParams

SHOWN_ALTERNATIVES = 5
USUAL_MARKERS = ("<think>", "</think>")

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
# A stage's other flags begin as the one that switches it on does.
_SWITCHES = {"dry_": "dry_multiplier", "no_repeat_ngram_": "no_repeat_ngram_size"}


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

    add = parser.add_argument_group(
        r"against loops and long thoughts (in TEXT, \n is a newline)"
    ).add_argument
    add(
        "--dry-multiplier", type=float, metavar="X", help="DRY: subtracted from a token that extends a repeat"
    )
    add("--dry-base", type=float, metavar="X", help="its growth with each repeated token (default: 1.75)")
    add("--dry-allowed-length", type=int, metavar="N", help="the shortest repeat that counts (default: 2)")
    add(
        "--dry-sequence-breakers",
        type=_unescaped,
        action="append",
        metavar="TEXT",
        help="a token that holds this text ends a repeat; repeat for more",
    )
    add("--dry-breaker-ids", type=_ids, action="extend", metavar="ID,...", help="so do these tokens")
    add("--dry-window", type=int, metavar="N", help="look only at the last N tokens (default: all)")
    add("--no-repeat-ngram-size", type=int, metavar="N", help="no N tokens in a row may come twice")
    add("--no-repeat-ngram-exempt-ids", type=_ids, action="extend", metavar="ID,...", help="never ban these")
    add(
        "--no-repeat-ngram-window",
        type=int,
        metavar="N",
        help="look only at the last N tokens (default: all)",
    )
    add("--thinking-token-budget", type=int, metavar="N", help="end a thought after N tokens")
    start, end = USUAL_MARKERS
    add("--thinking-start", type=_unescaped, metavar="TEXT", help=f"what opens a thought (default: {start})")
    add("--thinking-end", type=_unescaped, metavar="TEXT", help=f"what closes it (default: {end})")
    add(
        "--thinking-forced-end",
        type=_unescaped,
        metavar="TEXT",
        help="what to write when the budget is spent; it ends with --thinking-end",
    )


def sampling_defaults(arguments: argparse.Namespace) -> dict[str, Any]:
    """The sampling flags that were given, as the keys of a request."""
    names = [*(field.name for field in dataclasses.fields(SamplingParams)), "dry_sequence_breakers"]
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.requests is None:  # A request of a file may switch the stage on itself.
        _refuse_idle_settings(given)
    if arguments.show_probs:
        given.setdefault("logprobs", SHOWN_ALTERNATIVES)
    if "logit_bias" in given:
        given["logit_bias"] = dict(arguments.logit_bias)
        if len(given["logit_bias"]) < len(arguments.logit_bias):
            raise InvalidParams("--logit-bias names a token twice")
    return given


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refuse_idle_settings(given: dict[str, Any]) -> None:
    for name in given:
        for prefix, switch in _SWITCHES.items():
            if name.startswith(prefix) and switch not in given:
                raise InvalidParams(f"{flag_of(name)} does nothing without {flag_of(switch)}")


def _unescaped(text: str) -> str:
    """A shell passes a quoted backslash and n on as those two characters, where a newline was meant."""
    if not text or re.search("[\ud800-\udfff]", text):
        raise argparse.ArgumentTypeError(f"expected some valid Unicode text, got {text!r}")
    return re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], text)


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
