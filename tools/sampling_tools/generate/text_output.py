"""The output for one prompt: its text on stdout as it comes, then remarks on stderr."""

import math
from collections.abc import Iterable

from rich.columns import Columns
from rich.table import Column, Table
from rich.text import Text

from ..terminal import counted, note, stderr_console
from .completion import Completion, TokenLogprobs
from .model import LanguageModel


def stream_text(completion: Completion, steps: Iterable[object], model: LanguageModel) -> None:
    written = 0
    for _ in steps:
        print(completion.text[written:], end="", flush=True)
        written = len(completion.text)
    print(flush=True)
    if completion.logprobs:
        stderr_console().print(_logprobs_table(completion.logprobs, model))
    if completion.finish_reason == "length":
        note(f"stopped at --max-tokens {len(completion.tokens)}")
    elif completion.finish_reason == "context":
        note(f"stopped at the model's context limit of {model.context_limit} tokens")
    report_statuses(completion, "")


def report_statuses(completion: Completion, prefix: str) -> None:
    if completion.nan_steps:
        steps = counted(completion.nan_steps, "step")
        note(f"warning: {prefix}status NAN at {steps}: the model's NaN logits were passed over", "yellow")
    if completion.finish_reason == "empty":
        tokens = counted(len(completion.tokens), "token")
        note(f"error: {prefix}status EMPTY after {tokens}: every token is banned or NaN", "red")
    elif completion.schema_fault:
        advice = "; raise --max-tokens" if completion.finish_reason == "length" else ""
        note(f"error: {prefix}{completion.schema_fault}{advice}", "red")


def _logprobs_table(logprobs: list[TokenLogprobs], model: LanguageModel) -> Table:
    numbers = [Column(name, justify="right", no_wrap=True) for name in ("id", "prob", "rank")]
    table = Table(Column("token", overflow="fold"), *numbers, Column("likeliest", overflow="fold"), box=None)
    for drawn in logprobs:
        entries = [
            Text(f"{model.label(token)!r} {_percent(logprob)}", "bold" if token == drawn.token else "")
            for token, logprob in drawn.likeliest
        ]
        # Wrapped as plain text, a line could break at the space inside a token.
        likeliest = Columns(entries, padding=(0, 2))
        label = repr(model.label(drawn.token))
        table.add_row(label, str(drawn.token), _percent(drawn.logprob), str(drawn.rank), likeliest)
    return table


def _percent(logprob: float) -> str:
    return f"{100 * math.exp(logprob):.3g}%"
