import dataclasses
import importlib.util
import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--soak-steps", type=int, default=600, help="the length of the soak test")
    parser.addoption(
        "--soak-seed", type=int, default=0, help="another seed gives the soak test other requests"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Spares Triton's interpreter two costs that change no result.

    It swaps its language in again at every call of a helper, where once a launch will do. And it checks each
    integer operation for overflow, but reports none outside its debug mode.
    """
    if importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    call, launch, seen = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__, set()

    def call_helper(helper, *arguments, **options):
        if helper.fn.__module__ in seen:
            return helper.rewrite()(*arguments, **options)
        seen.add(helper.fn.__module__)
        return call(helper, *arguments, **options)

    def launch_kernel(executor, *arguments, **options):
        seen.clear()
        return launch(executor, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call_helper)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_kernel)
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield
