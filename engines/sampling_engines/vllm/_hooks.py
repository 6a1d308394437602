"""The places where the plugin enters vLLM, which has no hook for a sampler of another's making."""

import functools
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from sampling_core import BackendUnavailable, registered_backends

from .._wrapping import run_after
from ._front_end import check_stages
from ._params import refuse_past_worker_limits


@functools.cache
def install_hooks(backend: str) -> None:
    """This runs in the API process too, so it leaves the worker's modules and the device alone."""
    if backend not in (known := ["auto", *registered_backends()]):
        raise BackendUnavailable(f"SAMPLING_CORE_BACKEND is {backend!r}, but it takes {', '.join(known)}")
    # This is the API process's last change to a request's lists of ids, and an error here is an HTTP 400.
    run_after(SamplingParams, "update_from_generation_config", refuse_past_worker_limits)
    process_inputs = InputProcessor.process_inputs

    @functools.wraps(process_inputs)
    def process_and_check(processor: Any, *arguments: Any, **options: Any) -> Any:
        request = process_inputs(processor, *arguments, **options)
        check_stages(processor, request)
        return request

    InputProcessor.process_inputs = process_and_check
    # Every kind of worker passes through this wrapper, so none can go on without us in silence.
    run_after(WorkerWrapperBase, "init_device", lambda wrapper, *_: _follow(wrapper.worker, backend))


def _follow(worker: Any, backend: str) -> None:
    from ._attach import attach, check_runner
    from ._shards import choose_shard

    def take_over(*_: object) -> None:
        runner = worker.model_runner
        if sampler := attach(runner, backend, choose_shard(runner, backend)):
            run_after(worker, "compile_or_warm_up_model", sampler.end_start_up)

    check_runner(getattr(worker, "model_runner", None))
    # What is allocated within `load_model` counts as weights, and vLLM's deepest sleep discards those.
    run_after(worker, "load_model", take_over)
