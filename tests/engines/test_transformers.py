"""custom_generate, on a real model and on tiny random ones."""

import functools

import pytest
import torch
import transformers
from engines.launches import recorded_launches

from sampling_core import (
    CapacityError,
    InvalidParams,
    Request,
    Sampler,
    SamplingError,
    SamplingParams,
    SlotSampler,
    ThinkingMarkers,
    Unsupported,
    custom_generate,
)

END = 1
PROMPTS = [[5, 6, 7, 8], [9, 10]]
PADDED = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10]]),
    "attention_mask": torch.tensor([[1] * 4, [0, 0, 1, 1]]),
}


class Streamer(list):
    put = list.append

    def end(self):
        self.append("end")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.LlamaConfig(
        vocab_size=40, eos_token_id=END, pad_token_id=0, initializer_range=0.3, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def ours(model, inputs=PADDED, **options):
    return model.generate(**inputs, **{"max_new_tokens": 8, **options}, custom_generate=custom_generate)


def by_hand(model, prompt, params):
    tokens = list(prompt)
    with Sampler("torch_ref", vocab_size=40, conventions="transformers") as sampler, torch.no_grad():
        sampler.prepare_step([Request(0, params, prompt)])
        while len(tokens) < len(prompt) + 8 and tokens[-1] != END:
            tokens.append(int(sampler.step(model(torch.tensor([tokens])).logits[:, -1]).tokens))
    return tokens[len(prompt) :]


def written(output):
    rows = output[:, 4:].tolist()
    return [row[: row.index(END) + 1] if END in row else row for row in rows]


@pytest.mark.parametrize("prompts", [1, 2])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "typical_p": 0.9}], ids=["a step", "its parts"])
def test_the_first_token_compiles_all_that_the_later_ones_run(model, prompts, options):
    """That is why this adapter makes no warm-up."""
    pytest.importorskip("triton")
    inputs, served = {name: each[:prompts] for name, each in PADDED.items()}, []
    for length in (1, 3):
        with recorded_launches() as launches:
            ours(
                model,
                inputs,
                sampling_backend="triton",
                max_new_tokens=length,
                min_new_tokens=length,
                **options,
            )
        served.append(launches.served)
    assert served[0] == served[1] != set()


@pytest.mark.model
def test_greedy_with_a_repetition_penalty_equals_stock_on_a_real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    real = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer(["The sea, the sea, the sea and", "One two"], return_tensors="pt", padding=True)
    options = {"max_new_tokens": 16, "do_sample": False, "repetition_penalty": 1.5}
    output = ours(real, inputs, **options)
    assert torch.equal(output, real.generate(**inputs, **options))
    assert not torch.equal(output, ours(real, inputs, **options | {"repetition_penalty": 1.0}))


@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_each_padded_row_gets_what_its_own_parameters_give_it_alone(model, backend):
    params = [
        SamplingParams(top_k=9, seed=1, repetition_penalty=3),
        SamplingParams(seed=2, frequency_penalty=2),
    ]
    output = ours(model, sampling_params=params, sampling_backend=backend)
    assert written(output) == [by_hand(model, *each) for each in zip(PROMPTS, params, strict=True)]


def test_dry_and_an_ngram_window_act_on_each_row_as_they_do_alone(model):
    few = {"temperature": 0, "allowed_token_ids": [2, 3, 4]}
    dry, window = {"dry_multiplier": 99, "dry_allowed_length": 1}, {"no_repeat_ngram_window": 2}
    params = [few | dry | {"no_repeat_ngram_size": 0}, few | window]
    output = written(ours(model, sampling_params=params, no_repeat_ngram_size=1))
    alone = [SamplingParams(**few | dry), SamplingParams(**few | window, no_repeat_ngram_size=1)]
    assert output == [by_hand(model, *each) for each in zip(PROMPTS, alone, strict=True)]
    assert all(
        one != other for one, other in zip(output, written(ours(model, sampling_params=few)), strict=True)
    )


def test_a_budget_ends_a_thought_and_needs_its_markers(model):
    params = {"thinking_token_budget": 3, "allowed_token_ids": [2]}
    output = ours(model, sampling_params=params, sampling_thinking=ThinkingMarkers([7], [30], [31, 30]))
    assert written(output) == [[2, 2, 31, 30, 2, 2, 2, 2], [2] * 8]
    with pytest.raises(InvalidParams, match="needs sampling_thinking=ThinkingMarkers"):
        ours(model, sampling_params=params)


def test_a_history_that_no_sampler_can_keep_is_refused(model):
    with pytest.raises(CapacityError, match=r"no_repeat_ngram_window would have 1048580 .* max_new_tokens"):
        ours(model, sampling_params={"no_repeat_ngram_size": 2}, max_new_tokens=2**20)


def test_a_dict_changes_only_some_of_the_generation_config(model):
    config = transformers.GenerationConfig(do_sample=True, temperature=1.5, top_p=0.8, top_k=7, min_p=0.01)
    output = ours(
        model, generation_config=config, sampling_params={"seed": 3, "top_p": 0.95}, num_return_sequences=2
    )
    params = SamplingParams(temperature=1.5, top_p=0.95, top_k=7, min_p=0.01, seed=3).fork(4)
    assert written(output) == [by_hand(model, PROMPTS[row // 2], each) for row, each in enumerate(params)]


@pytest.mark.parametrize(
    "options",
    [{"min_new_tokens": 6}, {"min_length": 9}, {"suppress_tokens": list(range(2, 30))}, {"use_cache": False}],
    ids=str,
)
def test_options_act_as_in_stock_generate(model, options):
    first = ours(model)[0, 4:].tolist()
    options = options | {"eos_token_id": first[1], "bad_words_ids": [[first[0], first[2]], [first[3]]]}
    assert torch.equal(ours(model, **options), model.generate(**PADDED, max_new_tokens=8, **options))


def test_stopping_criteria_streamers_and_outputs_work(model):
    streamer, criteria = (
        Streamer(),
        transformers.StoppingCriteriaList([lambda ids, scores: torch.tensor([ids.shape[1] == 7] * 2)]),
    )
    output = ours(
        model, streamer=streamer, stopping_criteria=criteria, return_dict_in_generate=True, output_logits=True
    )
    assert output.sequences.shape == (2, 7) and len(output.logits) == 3 and output.logits[0].isfinite().all()
    assert torch.equal(torch.stack(streamer[1:-1], dim=1), output.sequences[:, 4:]) and streamer[-1] == "end"


def test_set_seed_repeats_an_unseeded_run(model):
    def sampled(seed):
        torch.manual_seed(seed)
        return ours(model, do_sample=True, temperature=5.0).tolist()

    assert sampled(1) == sampled(1) != sampled(2)


def test_an_encoder_decoder_model_works():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=40, d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    assert torch.equal(
        ours(model, repetition_penalty=9.0),
        model.generate(**PADDED, max_new_tokens=8, repetition_penalty=9.0),
    )


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_beams": 2}, "num_beams"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"sampling_params": {"logprobs": 1}}, "logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, options, name):
    with pytest.raises(Unsupported, match=name):
        ours(model, **options)


def test_an_assistant_is_refused(model):
    with pytest.raises(Unsupported, match="assistant_model"):
        ours(model, {"input_ids": torch.tensor([[5]])}, assistant_model=model)


def test_mistakes_are_named(model):
    with pytest.raises(InvalidParams, match="1 entries, but there are 2 prompts"):
        ours(model, sampling_params=[{}])
    with pytest.raises(InvalidParams, match="unknown parameter 'max_tokens'"):
        ours(model, sampling_params={"max_tokens": 3})
    with pytest.raises(SamplingError, match="row 1 has no token left"):
        ours(model, sampling_params=[None, {"allowed_token_ids": [3], "bad_words": [[3]]}])


def wrapper(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs):
    return custom_generate(model, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)


def wrapper_that_names_the_streamer(model, input_ids, streamer=None, **kwargs):
    return wrapper(model, input_ids, streamer=streamer, **kwargs)


@pytest.mark.parametrize(
    "function",
    [
        wrapper,
        wrapper_that_names_the_streamer,
        functools.partial(custom_generate, sampling_backend="torch_ref"),
    ],
)
def test_a_wrapper_feeds_and_ends_the_streamer(model, function):
    streamer = Streamer()
    output = model.generate(**PADDED, max_new_tokens=3, streamer=streamer, custom_generate=function)
    assert torch.equal(torch.stack(streamer[1:-1], dim=1), output[:, 4:]) and streamer[-1] == "end"


def test_a_wrapper_cannot_hide_an_assistant(model):
    with pytest.raises(Unsupported, match="assistant_model"):
        model.generate(torch.tensor([[5]]), max_new_tokens=3, assistant_model=model, custom_generate=wrapper)


@pytest.mark.parametrize("edit", [lambda list_: list_.append(transformers.TopKLogitsWarper(1)), list.reverse])
def test_a_wrapper_may_edit_the_list(model, edit):
    def editing(model, input_ids, logits_processor, **kwargs):
        edit(logits_processor)
        seen.append(logits_processor(input_ids, torch.arange(40.0).expand(2, -1)))
        return custom_generate(model, input_ids, logits_processor, **kwargs)

    seen = []
    options = {"do_sample": True, "temperature": 5.0, "top_p": 0.5, "max_new_tokens": 1}
    with model.lm_head.register_forward_hook(lambda _, __, logits: torch.arange(40.0).expand_as(logits)):
        drawn = {int(model.generate(**PADDED, **options, custom_generate=editing)[0, -1]) for _ in range(20)}
    assert drawn == {39} == set(seen[0][0].isfinite().nonzero().flatten().tolist())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_ends_the_streamer_and_closes_the_sampler(model, monkeypatch, error):
    def failing(input_ids, scores):
        if input_ids.shape[1] == 6:
            raise error
        return scores

    streamer, closed, close = Streamer(), [], SlotSampler.close
    monkeypatch.setattr(SlotSampler, "close", lambda self: closed.append(close(self)))
    with pytest.raises(error):
        ours(model, streamer=streamer, logits_processor=[failing])
    assert len(streamer) == 4 and streamer[-1] == "end" and len(closed) == 1


@pytest.mark.parametrize("params", [{"top_q": 1}, {"logprobs": 1}, {"stop_token_ids": [40]}], ids=str)
def test_a_refusal_ends_the_streamer(model, params):
    streamer = Streamer()
    with pytest.raises(SamplingError):
        ours(model, streamer=streamer, sampling_params=params)
    assert streamer[1:] == ["end"]


def test_a_model_with_a_loop_of_its_own_is_refused(model, monkeypatch):
    monkeypatch.setattr(type(model), "_sample", lambda *args, **kwargs: None)
    with pytest.raises(Unsupported, match="LlamaForCausalLM has a loop of its own"):
        ours(model)


def test_synced_gpus_reaches_the_loop(model, monkeypatch):
    def has_unfinished(finished, synced_gpus, device):
        seen.add(synced_gpus)
        return not finished

    seen = set()
    monkeypatch.setattr(model, "_has_unfinished_sequences", has_unfinished)
    ours(model, synced_gpus=True)
    assert seen == {True}


@pytest.mark.parametrize("options", [{}, {"typical_p": 0.9}], ids=str)
def test_the_history_is_handed_to_the_sampler_once(model, monkeypatch, options):
    calls, prepare_step = [], SlotSampler.prepare_step
    monkeypatch.setattr(SlotSampler, "prepare_step", lambda *args: calls.append(prepare_step(*args)))
    params = {"frequency_penalty": 1}
    output = ours(model, do_sample=True, min_new_tokens=8, sampling_params=params, **options)
    assert output.shape[1] == 12 and len(calls) == 1


def test_the_configs_penalty_and_filters_are_fused(model, monkeypatch):
    for name in ("RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper", "TopPLogitsWarper"):
        monkeypatch.setattr(getattr(transformers, name), "__call__", lambda *_: pytest.fail("not fused"))
    options = {"repetition_penalty": 1.5, "temperature": 2.0, "top_p": 0.9}
    output = ours(
        model,
        {"input_ids": torch.tensor(PROMPTS[:1])},
        do_sample=True,
        sampling_params={"seed": 1},
        **options,
    )
    assert written(output) == [by_hand(model, PROMPTS[0], SamplingParams(**options, seed=1))]


@pytest.mark.parametrize("backend", ["torch_ref", "triton"])
def test_our_own_adjustments_keep_their_order_around_a_callers_processor(model, backend):
    params = {"seed": 1, "frequency_penalty": 1.5, "logit_bias": {7: 4.0}, "bad_words": [[7, 7]]}
    options = {"do_sample": True, "repetition_penalty": 3.0, "top_k": 9, "sampling_backend": backend}
    output = ours(model, sampling_params=params, logits_processor=[lambda ids, scores: scores], **options)
    expected = SamplingParams(**params, repetition_penalty=3, top_k=9).fork(2)
    assert written(output) == [by_hand(model, *each) for each in zip(PROMPTS, expected, strict=True)]
