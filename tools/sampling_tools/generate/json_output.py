"""The output for a file of requests: a line of JSON for each on stdout, and progress on stderr."""

import json
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..terminal import counted, note, stderr_console
from .completion import Completion, TokenLogprobs
from .job import Job
from .model import LanguageModel
from .text_output import report_statuses


def write_results(
    jobs: Sequence[Job],
    start: Callable[[Job], list[Completion]],
    run_steps: Callable[[Iterable[Completion]], Iterable[list[Completion]]],
    model: LanguageModel,
) -> bool:
    """Write each job's result as soon as it and all before it have finished. True if none failed."""
    unwritten: deque[tuple[Job, list[Completion]]] = deque()
    troubled: list[tuple[Job, Completion]] = []

    def waiting() -> Iterator[Completion]:
        """A job's completions are made only when a row is free for the first, and dropped once written."""
        for job in jobs:
            unwritten.append((job, start(job)))
            yield from unwritten[-1][1]

    started, tokens = time.perf_counter(), 0
    counted_tokens: dict[Completion, int] = {}
    console = stderr_console()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=sum(job.order.choices for job in jobs))
        for advanced in run_steps(waiting()):
            for each in advanced:
                tokens += len(each.tokens) - counted_tokens.pop(each, 0)
                if not each.finish_reason:
                    counted_tokens[each] = len(each.tokens)
            finished = sum(each.finish_reason is not None for each in advanced)
            progress.update(task, advance=finished, description=counted(tokens, "token"))
            while unwritten and all(each.finish_reason for each in unwritten[0][1]):
                job, completions = unwritten.popleft()
                _print_beside_progress(
                    progress, json.dumps(_result(job, completions, model), ensure_ascii=False)
                )
                troubled += [(job, each) for each in completions if each.has_failed or each.nan_steps]
    for job, completion in troubled:
        report_statuses(completion, f"{job.order.place}: ")
    seconds = time.perf_counter() - started
    note(f"{counted(len(jobs), 'request')}, {counted(tokens, 'token')} in {seconds:.1f} s")
    return not any(completion.has_failed for _, completion in troubled)


def _print_beside_progress(progress: Progress, line: str) -> None:
    shares_screen = sys.stdout.isatty() and not progress.disable
    if shares_screen:
        progress.stop()
    print(line, flush=True)
    if shares_screen:
        progress.start()


def _result(job: Job, completions: list[Completion], model: LanguageModel) -> dict[str, Any]:
    return {
        "line": job.order.place and job.order.place.line,
        "id": job.order.id,
        "choices": [_choice(index, completion, model) for index, completion in enumerate(completions)],
        "usage": {
            "prompt_tokens": len(job.prompt),
            "completion_tokens": sum(len(completion.tokens) for completion in completions),
        },
    }


def _choice(index: int, completion: Completion, model: LanguageModel) -> dict[str, Any]:
    choice: dict[str, Any] = {
        "index": index,
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "seed": completion.params.seed,
        "token_ids": completion.tokens,
    }
    if completion.nan_steps:
        choice["nan_steps"] = completion.nan_steps
    if completion.params.logprobs is not None:
        choice["logprobs"] = [_logprobs_entry(drawn, model) for drawn in completion.logprobs]
    return choice


def _logprobs_entry(drawn: TokenLogprobs, model: LanguageModel) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        # JSON has no infinity.
        return {"id": token, "token": model.label(token), "logprob": logprob if logprob > -math.inf else None}

    likeliest = [entry(token, logprob) for token, logprob in drawn.likeliest]
    return entry(drawn.token, drawn.logprob) | {"rank": drawn.rank, "top_logprobs": likeliest}
