"""Each rank holds a shard of the output layer, and all end with the same tokens.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import math
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from sampling_core import Request, Sampler, SamplingParams

VOCAB_SIZE, HIDDEN_SIZE = 1000, 16


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=timedelta(seconds=60))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    width = math.ceil(VOCAB_SIZE / ranks)
    torch.manual_seed(0)
    embeddings = torch.randn(ranks * width, HIDDEN_SIZE).to(device)
    own_shard = embeddings[rank * width : (rank + 1) * width]

    with Sampler(
        "auto", vocab_size=VOCAB_SIZE, device=device, process_group=dist.group.WORLD, shard_width=width
    ) as sampler:
        # Every rank makes the same calls. The request has no seed, yet all ranks give it the same one.
        sampler.prepare_step([Request("a", SamplingParams(top_p=0.9, presence_penalty=50), prompt=[7])])
        tokens, text = torch.tensor([7], device=device), []
        for _ in range(8):
            tokens = sampler.step(embeddings[tokens] @ own_shard.T).tokens
            text.append(int(tokens))
    print(f"rank {rank}: {text}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
