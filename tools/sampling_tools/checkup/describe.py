"""The child that opens a backend's devices, and writes down what they are."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from sampling_core import BackendUnavailable, Sampler

from . import tenstorrent


def describe(backend: str) -> dict[str, Any]:
    with Sampler(backend, vocab_size=32, max_requests=1) as sampler:
        info = sampler.device_info
        facts = {"name": info.name, "kind": info.kind, "can_trace": sampler.capabilities.capture}
        if backend == tenstorrent.BACKEND:
            facts["kind"] = "card" if info.kind == "hardware" else info.kind
            facts |= tenstorrent.mesh_facts(sampler.device)
        return facts


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        arguments.json.write_text(json.dumps(describe(arguments.backend)), encoding="utf-8")
    except BackendUnavailable as error:
        sys.exit(f"error: {error}")
