"""custom_generate against stock `generate`, token for token.

Stock's `multinomial` is replaced by a draw with our noise. The tokens are then equal only if both drew from
the same distribution at every step.
"""

import copy
import math

import pytest
import torch
import transformers
from transformers import TopKLogitsWarper, TopPLogitsWarper

from sampling_core import Request, Sampler, SamplingParams, custom_generate

END, SEED, VOCAB_SIZE = 1, 7, 40
PADDED = {
    "input_ids": torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10], [0, 3, 3, 8]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1]]),
}
SEQ2SEQ_SIZES = {
    "d_model": 16,
    "init_std": 0.5,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
}


def build(model_type, config):
    torch.manual_seed(0)
    return model_type(config).eval()


@pytest.fixture(scope="module")
def llama():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE, eos_token_id=END, pad_token_id=0, initializer_range=0.3, **sizes
    )
    return build(transformers.LlamaForCausalLM, config)


def stock(model, inputs=PADDED, unseen=None, **options):
    """`unseen` is how many ids of each row do not count towards the position of its noise."""
    if unseen is None:
        padded = "attention_mask" in inputs and not model.config.is_encoder_decoder
        unseen = (inputs["attention_mask"] == 0).sum(1).tolist() if padded else [0] * 3
    widths, process = [], transformers.LogitsProcessorList.__call__

    def note_width(self, input_ids, scores):
        widths.append(input_ids.shape[1])
        return process(self, input_ids, scores)

    def draw(probs, num_samples):
        assert not probs.isnan().any(), "stock's own draw would refuse these"
        copies = max(len(probs) // len(unseen), 1)
        with Sampler("torch_ref", vocab_size=probs.shape[1], max_requests=len(probs)) as sampler:
            sampler.prepare_step(
                Request(row, params, [0] * (widths[-1] - unseen[row // copies]))
                for row, params in enumerate(SamplingParams(seed=SEED).fork(len(probs)))
            )
            return sampler.step(probs.log().float()).tokens.long()[:, None]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.LogitsProcessorList, "__call__", note_width)
        patch.setattr(torch, "multinomial", draw)
        return model.generate(**inputs, **{"max_new_tokens": 10} | options)


def ours(model, inputs=PADDED, params=None, **options):
    if params is None or isinstance(params, dict):
        params = {"seed": SEED} | (params or {})
    options = {"max_new_tokens": 10, "sampling_params": params} | options
    return model.generate(**inputs, **options, custom_generate=custom_generate)


class Louder(transformers.TemperatureLogitsWarper):
    def __call__(self, input_ids, scores):
        return scores * self.temperature


OPTIONS = {
    "filters": {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    "top-p above 1": {"top_p": 1.5},
    "penalty on padded rows": {"repetition_penalty": 0.3},
    "typical_p": {"temperature": 2.0, "typical_p": 0.5},
    "cutoffs": {"top_p": 0.95, "epsilon_cutoff": 0.02, "eta_cutoff": 0.05},
    "ngrams": {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1},
    "bias before the penalty": {"sequence_bias": [[[8], 3.0], [[8, 4], 5.0]], "repetition_penalty": 2.0},
    "forced past a ban": {"forced_eos_token_id": END, "min_new_tokens": 10},
    "length penalty": {"exponential_decay_length_penalty": (2, 1.5)},
    "prefix function": {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 20, 30]},
    "watermark": {"watermarking_config": transformers.WatermarkingConfig(bias=4.0), "top_k": 9},
    "normalised": {"renormalize_logits": True, "temperature": 3.0},
    "invalid values removed": {"remove_invalid_values": True, "bad_words_ids": [[3]]},
    "nothing suppressed": {"begin_suppress_tokens": [], "suppress_tokens": []},
    "suppressed": {"begin_suppress_tokens": list(range(20)), "suppress_tokens": [25, 99, -1]},
    "200 bad words": {"bad_words_ids": [[2 + token % 30] for token in range(200)]},
    "bad words that begin in the prompt": {"bad_words_ids": [[8, token] for token in range(38)]},
    "many long bad words": {"bad_words_ids": [[a, b] for a in range(9) for b in range(9)] + [[3] * 99]},
    "end token -1": {"eos_token_id": -1, "min_new_tokens": 3},
    "end token past the head": {"eos_token_id": [4, 99], "min_new_tokens": 3},
    "200 end tokens": {"eos_token_id": list(range(20, 220)), "min_length": 7},
    "no end token": {"eos_token_id": None, "min_new_tokens": 3},
    "caller's top-p": {"logits_processor": [TopPLogitsWarper(0.5)], "temperature": 5.0},
    "caller's equal top-p": {"logits_processor": [TopPLogitsWarper(0.8)], "top_p": 0.8, "top_k": 0},
    "caller's top-k": {"logits_processor": [TopKLogitsWarper(3, filter_value=-1.0)]},
    "caller's subclass": {"logits_processor": [Louder(3.0)], "temperature": 3.0},
    "caller's function": {"logits_processor": [lambda ids, scores: -scores.double()]},
    "caller's penalty": {
        "logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(0.3, prompt_ignore_length=4)],
        "repetition_penalty": 0.3,
    },
    "caller's minimum": {"logits_processor": [transformers.MinLengthLogitsProcessor(9, list(range(20)))]},
    "caller's bad end token": {
        "logits_processor": [transformers.NoBadWordsLogitsProcessor([[token] for token in range(38)])],
        "eos_token_id": list(range(38)),
    },
}


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_tokens_are_stocks(llama, options, do_sample):
    options = options | {"do_sample": do_sample}
    assert ours(llama, **options).tolist() == stock(llama, **options).tolist()


@pytest.mark.parametrize(
    "options",
    [{"penalty_alpha": 0.6, "top_k": 4}, {"guidance_scale": 2.0}, {"num_return_sequences": 3}],
    ids=str,
)
def test_tokens_are_stocks_for_one_prompt(llama, options):
    inputs, options = {"input_ids": PADDED["input_ids"][:1]}, options | {"do_sample": True}
    assert ours(llama, inputs, **options).tolist() == stock(llama, inputs, **options).tolist()


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_a_prompt_of_embeddings_works(llama):
    inputs = {"inputs_embeds": llama.model.embed_tokens(PADDED["input_ids"])}
    options = {"do_sample": True, "repetition_penalty": 2.0, "min_new_tokens": 2}
    assert ours(llama, inputs, **options).tolist() == stock(llama, inputs, **options).tolist()


def test_a_prompt_may_hold_an_id_past_the_head(llama):
    model = copy.deepcopy(llama)
    model.model.embed_tokens = torch.nn.Embedding(VOCAB_SIZE + 8, 32)
    inputs = {"input_ids": torch.tensor([[5, VOCAB_SIZE, 7]])}
    expected = stock(model, inputs, unseen=[1], do_sample=True)
    assert ours(model, inputs, do_sample=True).tolist() == expected.tolist()


# Each case has the config's options, a dict, and what stock must be told besides to mean the same.
CHANGES = {
    "null stays greedy": ({"do_sample": False}, {"temperature": None}, {}),
    "null keeps a filter": ({"do_sample": True, "top_k": 2}, {"top_k": None}, {}),
    "a filter stays greedy": ({"do_sample": False}, {"top_p": 0.9}, {}),
    "top-k wakes": ({"top_k": 1}, {"temperature": 5}, {"do_sample": True, "temperature": 5.0}),
    "typical_p wakes": ({"typical_p": 0.3}, {"temperature": 5}, {"do_sample": True, "temperature": 5.0}),
    "greedy": ({"do_sample": True, "typical_p": 0.2}, {"temperature": 0}, {"do_sample": False}),
    "filter off": ({"do_sample": True, "top_k": 2}, {"top_k": -1}, {"top_k": 0}),
    "filter on": ({"do_sample": True, "temperature": 3.0}, {"top_p": 0.5}, {"top_p": 0.5}),
    "penalty": ({"repetition_penalty": 0.2}, {"repetition_penalty": 1}, {"repetition_penalty": 1.0}),
    "bad words": (
        {"bad_words_ids": [[token] for token in range(2, 20)]},
        {"bad_words": [[token] for token in range(20, 40)]},
        {"bad_words_ids": [[token] for token in range(20, 40)]},
    ),
    "bias": (
        {"repetition_penalty": 3.0, "eos_token_id": END},
        {"logit_bias": {8: 9.0}},
        {"sequence_bias": [[[8], 9.0]]},
    ),
    "penalty before a caller's bias": (
        {"logits_processor": [transformers.SequenceBiasLogitsProcessor([[[10], 9.0]])]},
        {"repetition_penalty": 9},
        {"repetition_penalty": 9.0},
    ),
    "n-grams": ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
    "n-grams off": ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 0}, {"no_repeat_ngram_size": 0}),
    "minimum": (
        {"eos_token_id": list(range(30)), "min_new_tokens": 6},
        {"min_tokens": 2},
        {"min_new_tokens": 2},
    ),
    "stop ids": (
        {"do_sample": True},
        {"stop_token_ids": list(range(20, 30))},
        {"eos_token_id": [1, *range(20, 30)]},
    ),
    "stop ids and a minimum": (
        {"do_sample": True, "min_new_tokens": 4, "eos_token_id": list(range(20))},
        {"stop_token_ids": list(range(30, 40))},
        {"eos_token_id": [*range(20), *range(30, 40)]},
    ),
    "stop ids alone": (
        {"do_sample": True, "min_new_tokens": 2, "eos_token_id": None, "pad_token_id": None},
        {"stop_token_ids": list(range(20, 30))},
        {"eos_token_id": list(range(20, 30))},
    ),
}


@pytest.mark.parametrize(
    "foreign", [{}, {"forced_eos_token_id": END, "eta_cutoff": 0.03}], ids=["fused", "not"]
)
@pytest.mark.parametrize(("options", "params", "same"), CHANGES.values(), ids=CHANGES)
def test_a_dict_acts_as_the_same_change_to_the_config(llama, options, params, same, foreign):
    inputs = {"input_ids": PADDED["input_ids"] + 2}
    expected = stock(llama, inputs, **options | foreign | same)
    assert ours(llama, inputs, params, **options | foreign).tolist() == expected.tolist()


@pytest.mark.parametrize("foreign", [{}, {"typical_p": 0.7}], ids=["fused", "not"])
def test_each_row_changes_the_config_in_its_own_way(llama, foreign):
    options = {"do_sample": True, "top_k": 9, "bad_words_ids": [[each] for each in range(2, 20)], **foreign}
    options["eos_token_id"] = None
    params = [{"temperature": 0}, {"temperature": 4, "bad_words": [[30]]}, {}]
    same = [{"do_sample": False}, {"temperature": 4.0, "bad_words_ids": [[30]]}, {}]
    output = ours(llama, params=[each | {"seed": SEED + row} for row, each in enumerate(params)], **options)
    assert output.tolist() == [stock(llama, **options | each)[row].tolist() for row, each in enumerate(same)]


def test_sampling_params_replace_their_own_options_and_no_others(llama):
    kept = {"typical_p": 0.8, "logits_processor": [TopKLogitsWarper(20)], "eos_token_id": list(range(10))}
    replaced = {
        "top_k": 2,
        "repetition_penalty": 5.0,
        "suppress_tokens": list(range(30)),
        "min_new_tokens": 9,
    }
    params = SamplingParams(seed=SEED, temperature=2, min_tokens=3, stop_token_ids=[39])
    same = {"do_sample": True, "temperature": 2.0, "min_new_tokens": 3, "eos_token_id": [*range(10), 39]}
    assert ours(llama, params=params, **kept | replaced).tolist() == stock(llama, **kept | same).tolist()


def test_sampling_params_without_an_ngram_ban_leave_the_configs(llama):
    output = ours(llama, params=SamplingParams(temperature=0), no_repeat_ngram_size=1)
    assert output.tolist() == stock(llama, no_repeat_ngram_size=1).tolist() != stock(llama).tolist()


def test_an_ngram_ban_reaches_back_past_the_default_window(llama):
    inputs = {"input_ids": torch.tensor([[*range(2, 36), *[36] * 2100]])}
    options = {"max_new_tokens": 3, "suppress_tokens": [0, END]}
    output = ours(llama, inputs, {"no_repeat_ngram_size": 1}, **options)
    assert output.tolist() == stock(llama, inputs, no_repeat_ngram_size=1, **options).tolist()
    assert sorted(output[0, -3:].tolist()) == [37, 38, 39]


def test_a_rows_ngram_ban_is_stocks_for_that_row_without_its_padding(llama):
    options = {"suppress_tokens": list(range(12, VOCAB_SIZE)), "eos_token_id": None, "max_new_tokens": 8}
    output = ours(llama, params={"no_repeat_ngram_size": 1}, **options)
    for row, padding in enumerate([0, 2, 1]):
        alone = {"input_ids": PADDED["input_ids"][row : row + 1, padding:]}
        alone["attention_mask"] = torch.ones_like(alone["input_ids"])
        assert (
            output[row, padding:].tolist()
            == stock(llama, alone, no_repeat_ngram_size=1, **options)[0].tolist()
        )


def test_an_id_past_the_head_does_not_join_its_neighbours_into_an_ngram(llama):
    model = copy.deepcopy(llama)
    model.model.embed_tokens = torch.nn.Embedding(VOCAB_SIZE + 8, 32)
    inputs = {"input_ids": torch.tensor([[5, VOCAB_SIZE, 7, 5]])}
    params = {"no_repeat_ngram_size": 2, "logit_bias": {7: 99}}
    assert ours(model, inputs, params, max_new_tokens=1)[0, -1] == 7


@pytest.mark.parametrize(
    "ended_by", [{"eos_token_id": 3}, {"stopping_criteria": [lambda ids, _: ids[:, -1] == 3]}]
)
def test_a_row_that_has_ended_may_have_nothing_left(llama, ended_by):
    def only_one_token(input_ids, scores):
        scores = scores.clone()
        scores[0], scores[1:, 3] = -math.inf, -math.inf
        scores[0, 3] = 0 if input_ids.shape[1] == 4 else -math.inf
        return scores

    options = {"logits_processor": [only_one_token], **ended_by}
    assert ours(llama, **options).tolist() == stock(llama, **options).tolist()


@pytest.mark.parametrize("do_sample", [False, True])
def test_output_scores_are_stocks(llama, do_sample):
    options = {"do_sample": do_sample, "top_k": 5, "repetition_penalty": 2.0}
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    output, expected = ours(llama, **options), stock(llama, **options)
    assert torch.equal(torch.stack(output.scores), torch.stack(expected.scores))
    assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("do_sample", [False, True])
def test_barts_options_work(do_sample):
    config = transformers.BartConfig(vocab_size=VOCAB_SIZE, **SEQ2SEQ_SIZES)
    model = build(transformers.BartForConditionalGeneration, config)
    options = {
        "forced_bos_token_id": 0,
        "forced_eos_token_id": 2,
        "no_repeat_ngram_size": 3,
        "min_length": 56,
    }
    options |= {"length_penalty": 2.0, "early_stopping": True, "do_sample": do_sample}
    assert ours(model, **options).tolist() == stock(model, **options).tolist()


@pytest.mark.parametrize("do_sample", [False, True])
def test_t5s_options_work(do_sample):
    config = transformers.T5Config(
        vocab_size=VOCAB_SIZE,
        d_model=16,
        d_ff=16,
        d_kv=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    model = build(transformers.T5ForConditionalGeneration, config)
    options = {"no_repeat_ngram_size": 3, "min_length": 6, "length_penalty": 2.0, "do_sample": do_sample}
    assert ours(model, **options).tolist() == stock(model, **options).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8},
        {"temperature": 0.8, "return_timestamps": True},
        {"temperature": (0.0, 0.7), "logprob_threshold": -0.1, "return_timestamps": True},
    ],
    ids=str,
)
def test_whispers_options_work(options):
    tokens = {"pad_token_id": 20, "bos_token_id": 20, "eos_token_id": 20, "decoder_start_token_id": 21}
    sizes = {"num_mel_bins": 4, "max_source_positions": 8, "max_target_positions": 32, **SEQ2SEQ_SIZES}
    config = transformers.WhisperConfig(vocab_size=VOCAB_SIZE, **tokens, **sizes)
    model = build(transformers.WhisperForConditionalGeneration, config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        suppress_tokens=[1, 2, 7, 21, 22, 23],
        begin_suppress_tokens=[5, 20],
        is_multilingual=True,
        lang_to_id={"<|en|>": 22},
        task_to_id={"transcribe": 23},
        no_timestamps_token_id=29,
        max_initial_timestamp_index=2,
    )
    inputs = {"input_features": torch.randn(2, 4, 16), "language": "en", "force_unique_generate_call": True}
    assert ours(model, inputs, **options).tolist() == stock(model, inputs, **options).tolist()
