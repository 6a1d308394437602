"""A server's start-up, and then a little of all that its requests can ask for."""

import torch
from vllm_decoding import DEVICE, PROMPT, VOCAB_SIZE, params

REQUESTS = {
    "logprobs": params(temperature=0, logprobs=2, prompt_logprobs=3),
    "named ids": params(top_k=9, logprobs=1, logprob_token_ids=[5, 999]),
    "bans": params([[3, 4]], top_k=5, top_p=0.9, frequency_penalty=1, logit_bias={7: 2}),
    "handed over": params(top_k=5, repetition_penalty=1e-50),
}


def rows(count, dtype=torch.float32):
    return torch.randn(count, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)


def start_up(runner, dtype=torch.float32):
    """The trial turn has a request, and whole rows that are cut from a padded head's."""
    runner.add("trial", params().for_sampler_warmup(), PROMPT)
    runner.flush()
    logits = torch.zeros(1, VOCAB_SIZE + 24, dtype=dtype, device=DEVICE)[:, :VOCAB_SIZE]
    runner.sampler(logits, runner.batch(["trial"]))
    runner.remove("trial")
    runner.sampler.end_start_up()


def serve(runner, head, dtype=torch.float32, **sample_options):
    """`head` turns the scripted rows into a prompt's logits."""
    names, states, scorer = list(REQUESTS), runner.req_states, runner.prompt_logprobs_worker
    for name, request in REQUESTS.items():
        runner.add(name, request, PROMPT)
        scorer.add_request(name, states.req_id_to_index[name], request)
    runner.flush()
    batch = runner.batch(names)
    tables = states.all_token_ids.gpu, states.num_computed_tokens.gpu, states.prompt_len.np
    assert scorer.compute_prompt_logprobs(head, rows(batch.num_tokens, dtype), batch, *tables)
    runner.commit(batch, runner.sample(rows(len(names), dtype), batch))
    if runner.rejection_sampler is not None:
        batch = runner.batch(names, {"logprobs": [1], "bans": [3]})
        runner.sample(rows(len(names) + 2, dtype), batch, **sample_options)
