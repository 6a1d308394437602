"""Record a real model's logits, each row with the text that came before it.

Synthetic rows and random histories flatter a sampler. The file holds a dict: "logits", bfloat16
`[rows, vocab]`; "histories", a list of the ids before each row; and "tokens", int64 `[rows]`, the id that
followed each row. The rows go round the texts, so that any few of them are a fair sample.
"""

import argparse
import difflib
import heapq
import inspect
import pydoc_data.topics
import sys
import sysconfig
import textwrap
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTEST_HISTORY, LONGEST_HISTORY = 768, 1536


def texts_of_python() -> dict[str, str]:
    """Prose, a licence, code and a manual, all of which come with Python."""
    folders = sysconfig.get_path("stdlib"), sys.base_prefix
    licences = [path for folder in folders if (path := Path(folder, "LICENSE.txt")).is_file()]
    if not licences:
        raise ValueError("this Python came without its LICENSE.txt, so name your own files with --texts")
    licence = licences[0].read_text(encoding="utf-8")
    return {
        "Python's essays": f"{vars(heapq)['__about__']}\n{inspect.getdoc(difflib.SequenceMatcher)}",
        # The terms come after a history of the releases.
        "Python's licence": licence[max(0, licence.find("TERMS AND CONDITIONS")) :],
        "Python's textwrap.py": inspect.getsource(textwrap),
        "Python's manual": pydoc_data.topics.topics["debugger"],
    }


def read_texts(paths: list[Path]) -> dict[str, str]:
    texts = {}
    for path in paths:
        try:
            texts[str(path)] = path.read_text(encoding="utf-8")
        except OSError as error:
            raise ValueError(f"--texts: cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"--texts: {path} is not text in UTF-8") from None
    return texts


def history_lengths(name: str, token_count: int, rows: int) -> list[int]:
    """Evenly spaced and all different. Each leaves a token to follow it."""
    most = LONGEST_HISTORY - SHORTEST_HISTORY + 1
    if rows > most:
        raise ValueError(f"a text gives at most {most} rows, not {rows}: lower --rows, or name more --texts")
    if token_count < SHORTEST_HISTORY + rows:
        raise ValueError(f"{name} has {token_count} tokens, and {rows} rows need {SHORTEST_HISTORY + rows}")
    span = min(token_count - 1, LONGEST_HISTORY) - SHORTEST_HISTORY
    return [SHORTEST_HISTORY + span * row // max(1, rows - 1) for row in range(rows)]


@torch.inference_mode()
def record(texts: dict[str, str], rows: int) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    plan = []
    for first, (name, text) in enumerate(list(texts.items())[:rows]):
        ids = tokenizer(text, truncation=True, max_length=LONGEST_HISTORY + 1).input_ids
        places = range(first, rows, len(texts))
        plan.append((name, ids, places, history_lengths(name, len(ids), len(places))))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    logits = torch.empty(rows, model.config.vocab_size, dtype=torch.bfloat16)
    tokens = torch.empty(rows, dtype=torch.int64)
    histories: list[list[int]] = [[] for _ in range(rows)]
    for name, ids, places, lengths in plan:
        print(f"{name}: {len(lengths)} rows after {lengths[0]} to {lengths[-1]} tokens", file=sys.stderr)
        output = model(torch.tensor([ids[: lengths[-1]]]), logits_to_keep=torch.tensor(lengths) - 1)
        for place, length, row in zip(places, lengths, output.logits[0], strict=True):
            logits[place], histories[place], tokens[place] = row, ids[:length], ids[length]
    return {"logits": logits, "histories": histories, "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128, help="of all texts together (default: %(default)s)")
    parser.add_argument(
        "--texts", type=Path, nargs="+", metavar="FILE", help="default: four texts that come with Python"
    )
    parser.add_argument("--output", type=Path, required=True, help="the file to write, with torch.save")
    arguments = parser.parse_args()
    if arguments.rows < 1:
        parser.error(f"--rows must be at least 1, got {arguments.rows}")
    if arguments.output.is_dir():
        parser.error(f"--output must name a file, and {arguments.output} is a folder")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        texts = read_texts(arguments.texts) if arguments.texts else texts_of_python()
        recording = record(texts, arguments.rows)
    except ValueError as error:
        parser.error(str(error))
    torch.save(recording, arguments.output)


if __name__ == "__main__":
    main()
