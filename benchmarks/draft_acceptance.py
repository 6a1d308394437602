"""How often a draft model proposes the token that the target draws, with shared noise and with its own.

The target writes a text. At each of its positions, the draft model then proposes with the request's seed, and
with another. The last column is the mean overlap of the two distributions: rejection sampling's rate.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sampling_core import Request, Sampler, SamplingParams, custom_generate

PROMPTS = [
    "The ferry left before dawn, and",
    "Glaciers shape valleys in two ways.",
    "The city council voted last night to",
    "To make a good lentil soup, start by",
    "In the third quarter, the company's revenue",
    "She opened the letter and",
    "The main difference between a virus and a bacterium is",
    "After a slow first half, the visitors",
]
TOKENS = 96


def rates(target: Any, draft: Any, prompts: Any, temperature: float) -> list[float]:
    params = SamplingParams(temperature=temperature, seed=0).fork(len(PROMPTS))
    texts = target.generate(
        **prompts,
        max_new_tokens=TOKENS,
        eos_token_id=None,
        custom_generate=custom_generate,
        sampling_params=params,
    )
    hits = torch.zeros(3)
    for text, kept, own in zip(texts, prompts["attention_mask"], params, strict=True):
        text = text[int((kept == 0).sum()) :]
        prompt, output = text[:-TOKENS], text[-TOKENS:]
        ours, theirs = (model(text[None]).logits[0, -TOKENS - 1 : -1] for model in (target, draft))
        for column, seed in enumerate((own.seed, 1000 + (own.seed or 0))):
            with Sampler("torch_ref", vocab_size=ours.shape[1], max_requests=TOKENS) as sampler:
                seeded = SamplingParams(temperature=temperature, seed=seed)
                sampler.prepare_step([Request(at, seeded, prompt, output[:at]) for at in range(TOKENS)])
                hits[column] += (sampler.propose(theirs).tokens == output).sum()
        hits[2] += torch.minimum((ours / temperature).softmax(1), (theirs / temperature).softmax(1)).sum()
    return [float(count) / (len(PROMPTS) * TOKENS) for count in hits]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--draft-model", default="distilbert/distilgpt2")
    arguments = parser.parse_args()
    target, draft = (
        AutoModelForCausalLM.from_pretrained(name) for name in (arguments.model, arguments.draft_model)
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    print(f"{'temperature':<12}{'shared noise':>14}{'own noise':>11}{'overlap':>9}")
    for temperature in (0.7, 1.0):
        shared, own, overlap = rates(target, draft, prompts, temperature)
        print(f"{temperature:<12}{shared:>14.1%}{own:>11.1%}{overlap:>9.1%}", flush=True)


if __name__ == "__main__":
    main()
