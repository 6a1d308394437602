"""These tests need vLLM, which scripts/test-engine installs. With a GPU, those in-process use it."""

import logging
import os
from importlib import metadata

import pytest
import torch
from peers import vllm_on_cpu

pytest.register_assert_rewrite("vllm_decoding")

if not any(metadata.distributions(name="vllm")):
    collect_ignore_glob = ["test_vllm_*.py"]
elif not torch.cuda.is_available():
    os.environ.update(vllm_on_cpu.ENVIRONMENT)
    vllm_on_cpu.adapt()


def pytest_itemcollected(item):
    # Triton's interpreter and the client's completions give thousands of these.
    item.add_marker(pytest.mark.filterwarnings("ignore::DeprecationWarning"))


@pytest.fixture
def log(caplog, monkeypatch):
    """vLLM's loggers do not reach the root, where pytest listens."""
    logger = logging.getLogger("vllm.sampling_core")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
