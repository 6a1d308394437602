"""Record a real model's logits, for benchmarks and agreement checks that synthetic rows would flatter.

The model continues prompts of prose, code and chat with fixed seeds. The file holds a dict:
"logits", bfloat16 `[rows, vocab]`, and "tokens", int64 `[rows]`, the token that followed each row.
"""

import argparse
import inspect
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS_PER_PROMPT = 64

CONTINUATIONS = [
    "The ferry left before dawn, and by the time the fog lifted Marta had decided",
    "Glaciers shape valleys in two ways. The first",
    "LISBON, Tuesday. The city council voted last night to",
    "To make a good lentil soup, start by",
    "Le petit village se trouvait au bord de la mer, et chaque matin",
    'def merge_intervals(intervals):\n    """Merge overlapping intervals."""\n',
    "#include <stdio.h>\n\nstatic int count_words(const char *text) {\n",
    "-- Monthly revenue by customer\nSELECT",
    '{"name": "tide-tables", "version": "1.2.0",',
]
CHATS = [
    "Why is the sky blue?",
    "Write a short poem about a lighthouse.",
    "Write a JavaScript function that reverses a string.",
    "A train covers 180 km in 2.5 hours. What is its average speed?",
    "Give me five unusual names for a bakery.",
    "Draft an email that moves Friday's meeting to Monday.",
    "Invent the opening of a science fiction story.",
]


def continue_prompts(model: Any, tokenizer: Any, seed: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Each prompt's next rows of logits, with the token drawn from each, a position at a time."""
    chats = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        for text in CHATS
    ]
    batch = tokenizer(CONTINUATIONS + chats, return_tensors="pt", padding=True, padding_side="left")
    inputs, mask, cache = batch["input_ids"], batch["attention_mask"], None
    # transformers renamed this argument in its fifth version.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    generator = torch.Generator().manual_seed(seed)
    running = torch.ones(len(inputs), dtype=torch.bool)
    for _ in range(TOKENS_PER_PROMPT):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs.shape[1] :]
        output = model(
            inputs, attention_mask=mask, position_ids=positions, logits_to_keep=1, **{cache_name: cache}
        )
        logits = output.logits[:, -1].to(torch.bfloat16)
        # Drawn by torch, so that the recording owes nothing to the sampler that it is used to check.
        inputs = torch.multinomial(logits.float().softmax(1), 1, generator=generator)
        yield from zip(logits[running], inputs[running, 0].tolist(), strict=True)
        running &= inputs[:, 0] != tokenizer.eos_token_id
        mask, cache = torch.cat([mask, torch.ones_like(inputs)], dim=1), output[cache_name]


@torch.inference_mode()
def record(rows: int) -> dict[str, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    recorded = (row for seed in count() for row in continue_prompts(model, tokenizer, seed))
    logits = torch.empty(rows, model.config.vocab_size, dtype=torch.bfloat16)
    tokens = torch.empty(rows, dtype=torch.int64)
    with Progress(console=Console(stderr=True)) as progress:
        for row in progress.track(range(rows), description="Recording"):
            logits[row], tokens[row] = next(recorded)
    return {"logits": logits, "tokens": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1024, help="rows to record (default: %(default)s)")
    parser.add_argument("--output", type=Path, required=True, help="the file to write, with torch.save")
    arguments = parser.parse_args()
    if arguments.rows < 1:
        parser.error(f"--rows must be at least 1, got {arguments.rows}")
    if arguments.output.is_dir():
        parser.error(f"--output must name a file, and {arguments.output} is a folder")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    torch.save(record(arguments.rows), arguments.output)


if __name__ == "__main__":
    main()
