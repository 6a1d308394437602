"""Makes the folder from which compare_peers.py runs FlashInfer, TokenSpeed and vLLM.

It needs no GPU, but nvcc, the CUDA driver's library or a stub of it, cuRAND's headers, and the packages
in peers/requirements.txt.
"""

import argparse
import os
import sys
from pathlib import Path

from peers import flashinfer_build, wheels

TEXT_VOCAB_SIZES = (128_256, 50_257, 50_304)
"""The last two are GPT-2's odd vocabulary and the next multiple of 64."""
SYNTHETIC_VOCAB_SIZES = (128_256, 32_000, 262_144)
ROWS = (1, 8, 32, 128, 512)
TOP_K = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    wheels.unpack(folder / "wheels", folder / "site")
    sys.path.insert(0, str(folder / "site"))
    os.environ |= {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "FLASHINFER_WORKSPACE_BASE": str(folder)}
    flashinfer_build.build(folder / "libraries", {*TEXT_VOCAB_SIZES, *SYNTHETIC_VOCAB_SIZES}, ROWS, TOP_K)


if __name__ == "__main__":
    main()
