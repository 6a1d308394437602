"""These tests need TokenSpeed's wheels, which scripts/test-engine installs. With a GPU, they use it."""

import os
from importlib import metadata

if any(metadata.distributions(name="tokenspeed")):
    from peers import tokenspeed_runner

    os.environ.setdefault("SAMPLING_CORE_BACKEND", "auto")
    tokenspeed_runner.load()
else:
    collect_ignore_glob = ["test_*.py"]
