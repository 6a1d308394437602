"""These tests need SGLang's wheel, which scripts/test-engine installs. With a GPU, they use it."""

import os
from importlib import metadata

from peers.absent_packages import mock_packages

if any(metadata.distributions(name="sglang")):
    os.environ.setdefault("SAMPLING_CORE_BACKEND", "auto")
    # SGLang's own seeded draw is compiled by torch, which would take most of the tests' time.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    # Its sampler calls neither its JSON library nor its code for the files of models.
    mock_packages(
        [
            "meteorjson",
            "gguf",
            "sglang.srt.configs.all_configs",
            "sglang.srt.multimodal",
            "sglang.srt.hf_transformers",
        ]
    )
else:
    collect_ignore_glob = ["test_*.py"]
