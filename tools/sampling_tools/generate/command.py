"""Generate text with a Hugging Face model, for one prompt or a file of requests."""

import argparse
from collections.abc import Iterable, Iterator

import torch

from sampling_core import BackendConfig, InvalidParams, Sampler, ThinkingMarkers, probe_backend
from sampling_core.backend import CONVENTIONS

from ..terminal import FAILURE, CommandError, check_all, divert_native_output, memory_for, note
from ..values import integer
from .completion import Completion
from .engine import run_steps
from .grammar import Grammar
from .job import Job, make_job, try_admission
from .json_output import write_results
from .markers import check_marker_flags, read_markers
from .model import LanguageModel
from .model_batch import ModelBatch, position_switches
from .order import Order, checked_text, read_order
from .request_file import Entry, read_entries, read_text
from .sampling_flags import add_sampling_flags, sampling_defaults
from .schema import Schema
from .speculation import Speculation
from .text_output import stream_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DRAFT_TOKENS = 4
_DEFAULT = " (default: %(default)s)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (PROMPT | --requests FILE) [options]"
    add = parser.add_argument_group("input").add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="the prompt, or - to read it from standard input")
    add("--requests", metavar="FILE", help="run a JSON Lines file or a JSON array of requests as one batch")
    add("--system", metavar="TEXT", help="a system message, for chats that have none")
    add("--no-chat-template", action="store_true", help="continue the prompt as it is")
    add("--max-tokens", type=int, default=256, metavar="N", help="stop after N tokens" + _DEFAULT)
    add("--stop", action="append", metavar="TEXT", help="stop before this text; repeat for more")
    add("--json-schema", metavar="FILE", help="write only JSON that fits this schema")

    add_sampling_flags(parser)

    add = parser.add_argument_group("model and sampler").add_argument
    add("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder" + _DEFAULT)
    add("--draft-model", metavar="MODEL", help="a smaller one with the same tokens, to propose the next few")
    add(
        "--draft-tokens",
        type=int,
        metavar="N",
        help=f"how many it proposes at a time (default: {_DRAFT_TOKENS})",
    )
    dtypes = ["float32", "bfloat16", "float16"]
    add("--dtype", choices=dtypes, default="float32", help="the model's type" + _DEFAULT)
    add(
        "--backend", default="auto", metavar="NAME", help="one that `sampling-core backends` lists" + _DEFAULT
    )
    add("--device", help="such as cpu or cuda:1 (default: the backend's own)")
    add("--batch-size", type=int, default=16, metavar="N", help="the most rows at a time" + _DEFAULT)
    add(
        "--conventions",
        choices=list(CONVENTIONS),
        default="vllm",
        help="whose order of operations" + _DEFAULT,
    )
    modes = ["raw", "processed"]
    add("--logprobs-mode", choices=modes, default="raw", help="the model's odds, or the draw's" + _DEFAULT)


def run(arguments: argparse.Namespace) -> int:
    # All that can be checked without the model comes first, since loading one may take minutes.
    _check_flags(arguments)
    orders = _read_orders(arguments)
    has_budget = any(order.provisional_params().thinking_token_budget is not None for order in orders)
    check_marker_flags(arguments, has_budget)
    schema = None if arguments.json_schema is None else Schema(arguments.json_schema)
    divert_native_output()
    probe_backend(arguments.backend, arguments.device)

    model = LanguageModel(arguments.model, arguments.dtype)
    jobs = check_all(
        orders,
        lambda order: make_job(order, model, arguments.system, not arguments.no_chat_template),
        lambda order: order.place,
    )
    markers = read_markers(arguments, model) if has_budget else None
    grammar = None if schema is None else Grammar(schema, model)
    models, speculation = [model], None
    rows = _rows_for(jobs, model, arguments.batch_size)
    if arguments.draft_model is not None:
        models.append(LanguageModel(arguments.draft_model, arguments.dtype, "--draft-model"))
        rows, speculation = 1, Speculation(model, models[1], arguments.draft_tokens or _DRAFT_TOKENS)
    demand = f"--batch-size {arguments.batch_size}" if rows > 1 else f"--model {model.name}"
    with memory_for(demand), _sampler_for(jobs, rows, model, markers, arguments) as sampler:
        check_all(jobs, lambda job: try_admission(job, sampler), lambda job: job.order.place)
        for each in models if isinstance(sampler.device, torch.device) else ():
            each.network.to(sampler.device)
        if speculation is None:
            # The first step compiles all that the later ones run, so it needs no warm-up.
            batch = ModelBatch(model.network, rows)
        else:
            speculation.warm_up(sampler, max(job.order.max_tokens for job in jobs))

        def steps(completions: Iterable[Completion]) -> Iterator[list[Completion]]:
            if speculation is None:
                return run_steps(completions, batch, sampler, rows)
            return speculation.run_steps(completions, sampler)

        note(_heading(jobs, model, sampler))
        if arguments.requests is None:
            (completion,) = jobs[0].completions(model, grammar)
            stream_text(completion, steps([completion]), model)
            succeeded = not completion.has_failed
        else:
            succeeded = write_results(jobs, lambda job: job.completions(model, grammar), steps, model)
    if speculation is not None:
        note(speculation.summary())
    return 0 if succeeded else FAILURE


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.prompt is None and arguments.requests is None:
        raise CommandError('give a prompt, such as "Why is the sky blue?", or --requests FILE')
    if arguments.prompt is not None and arguments.requests is not None:
        raise CommandError("give a prompt or --requests, not both")
    if arguments.system is not None:
        checked_text("--system", arguments.system)
        if arguments.no_chat_template:
            raise CommandError("--system needs the chat template, which --no-chat-template turns off")
    integer("--max-tokens", arguments.max_tokens, 1)
    integer("--batch-size", arguments.batch_size, 1)
    if arguments.draft_tokens is not None:
        integer("--draft-tokens", arguments.draft_tokens, 1, BackendConfig.max_pending)
        if arguments.draft_model is None:
            raise CommandError("--draft-tokens needs --draft-model")
    if arguments.json_schema == "-" and "-" in (arguments.prompt, arguments.requests):
        raise CommandError("standard input cannot hold both --json-schema and the prompts")


def _read_orders(arguments: argparse.Namespace) -> list[Order]:
    defaults = sampling_defaults(arguments) | {
        "max_tokens": arguments.max_tokens,
        "stop": arguments.stop or [],
    }
    if arguments.requests is None:
        prompt = read_text("-").removesuffix("\n") if arguments.prompt == "-" else arguments.prompt
        return [read_order({"prompt": prompt}, defaults, arguments.model, None)]
    # Check the flags on a dummy request first, so that a wrong one is reported once and not for every line.
    # Its max_tokens is raised to min_tokens, because the real lines may raise theirs.
    enough = max(arguments.max_tokens, arguments.min_tokens or 0)
    read_order({"prompt": [0], "max_tokens": enough}, defaults, arguments.model, None)

    def read(entry: Entry) -> Order:
        if entry.fault:
            raise InvalidParams(entry.fault)
        return read_order(entry.value, defaults, arguments.model, entry.place)

    return check_all(read_entries(arguments.requests), read, lambda entry: entry.place)


def _rows_for(jobs: list[Job], model: LanguageModel, batch_size: int) -> int:
    """How many rows to run at once: only one if a text may pass one of the model's `position_switches`."""
    rows = min(batch_size, sum(job.order.choices for job in jobs))
    longest = max(len(job.prompt) + job.order.max_tokens for job in jobs)
    # The model never reads a text's last token.
    longest = min(longest, model.context_limit or longest) - 1
    switch = min(position_switches(model.network), default=longest)
    if rows > 1 and longest > switch:
        note(f"running one request at a time: the model's positions change past {switch:,} tokens")
        return 1
    return rows


def _sampler_for(
    jobs: list[Job],
    rows: int,
    model: LanguageModel,
    markers: ThinkingMarkers | None,
    arguments: argparse.Namespace,
) -> Sampler:
    return Sampler(
        arguments.backend,
        vocab_size=model.vocab_size,
        max_requests=rows,
        device=arguments.device,
        conventions=arguments.conventions,
        logprobs_mode=arguments.logprobs_mode,
        max_logprobs=max(job.params.logprobs or 0 for job in jobs),
        max_biased_ids=max(len(job.params.logit_bias or ()) for job in jobs),
        history_window=max(job.history_window for job in jobs),
        thinking=markers,
    )


def _heading(jobs: list[Job], model: LanguageModel, sampler: Sampler) -> str:
    device = sampler.device_info
    kind = "" if device.kind == "hardware" else f" ({device.kind})"
    heading = f"{model.name}, sampled by {sampler.backend_name} on {device.name}{kind}"
    if not any(job.seed_is_random for job in jobs):
        return heading
    if jobs[0].order.place is None:
        return f"{heading}, with --seed {jobs[0].params.seed}"
    return f"{heading}; a request without a seed gets a random one, which its result gives"
