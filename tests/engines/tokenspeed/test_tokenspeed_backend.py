"""The plugin, as TokenSpeed's own loader and registry make it, beside TokenSpeed's Triton backends."""

import functools
import itertools

import pytest
import torch
from peers.tokenspeed_runner import Runner
from tokenspeed.runtime.sampling.sampling_params import SamplingParams
from tokenspeed.runtime.sampling.tree_verify import TreeVerifyBatch

import sampling_core
from sampling_core import Request, Sampler, Unsupported
from sampling_engines.tokenspeed._backend import CoreSamplingBackend

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE, MAX_BS, PROMPT = 320, 4, [9, 9, 9]
FULL = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.25, "frequency_penalty": 0.5}
KINDS = [FULL, {"min_p": 0.1, "presence_penalty": 1.0, "logit_bias": {"2": 1.5}}, {"temperature": 0}]
PARENTS, DEPTHS = [-1, 0, 0, 2, 2], [0, 1, 1, 2, 2]


@pytest.fixture(autouse=True, params=["triton"] if DEVICE == "cuda" else ["torch_ref", "triton"])
def backend(request, monkeypatch):
    monkeypatch.setenv("SAMPLING_CORE_BACKEND", request.param)


def ours(width=1, **options):
    return Runner(None, DEVICE, VOCAB_SIZE, MAX_BS, width, **options)


def on_device(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def model(tokens):
    """Logits that depend on the whole output. The first ids are likely, so that tokens repeat."""
    logits = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(hash(tuple(tokens)) % 2**63))
    logits[:6] += 5
    return logits.to(DEVICE)


def admit(runner, kinds, names="abc"):
    """The pool indices differ from the rows, and the cache holds all of the prompt but its last token."""
    requests = [
        (name, 3 - row, SamplingParams(**kind, seed=row - 1))
        for row, (name, kind) in enumerate(zip(names, kinds, strict=False))
    ]
    runner.prepare(requests)
    runner.cache_lengths[1:] = len(PROMPT) - 1


def decode(runner, count, steps):
    outputs = [[] for _ in range(count)]
    for step in range(steps):
        logits = torch.stack([*map(model, outputs), *[model([])] * (MAX_BS - count)])
        tokens, lengths, _ = runner.run(logits, on_device([[0]] * MAX_BS) if step else None)
        assert (tokens.dtype, lengths.tolist()) == (torch.int32, [1] * MAX_BS)
        for output, token in zip(outputs, tokens.tolist(), strict=False):
            output.append(token)
        runner.cache_lengths[1:] += 1
    return outputs


def specified(kinds, steps):
    with Sampler("torch_ref", vocab_size=VOCAB_SIZE, conventions="tokenspeed", device=DEVICE) as sampler:
        params = [
            sampling_core.SamplingParams(**kind, seed=(row - 1) % 2**64) for row, kind in enumerate(kinds)
        ]
        sampler.prepare_step(Request(row, each, PROMPT) for row, each in enumerate(params))
        outputs = [[] for _ in kinds]
        for _ in range(steps):
            tokens = sampler.step(torch.stack([*map(model, outputs)])).tokens.tolist()
            outputs = [[*output, token] for output, token in zip(outputs, tokens, strict=True)]
    return outputs


def test_the_variable_selects_it_and_it_has_one_graph_variant():
    backend = ours(4).backend
    assert type(backend) is CoreSamplingBackend and backend.supports_tree_verify
    assert backend.cuda_graph_capture_variants(4) == (backend.cuda_graph_replay_variant(4),)


def test_seeded_tokens_are_the_specifications_and_a_new_id_starts_afresh():
    runner, expected = ours(), specified(KINDS, 6)
    runner.backend.prepare_capture(MAX_BS)
    decode(runner, 0, 2)  # TokenSpeed warms up on rows of padding.
    for names in ("abc", "def"):
        admit(runner, KINDS, names)
        assert decode(runner, 3, 6) == expected


@functools.cache
def by_stock(scenario, name, width=1, *arguments, **options):
    """TokenSpeed's kernels are slow in the interpreter, so both of our backends meet one run of them."""
    return scenario(Runner(name, DEVICE, VOCAB_SIZE, MAX_BS, width, **options), *arguments)


def greedy_tokens(runner):
    # TokenSpeed sends a bias through pinned memory, which a machine without a GPU lacks.
    changes = {"temperature": 0} if DEVICE == "cuda" else {"temperature": 0, "logit_bias": None}
    admit(runner, [kind | changes for kind in KINDS])
    return decode(runner, 3, 4)


def test_greedy_tokens_are_those_of_triton_full():
    assert greedy_tokens(ours()) == by_stock(greedy_tokens, "triton_full")


def verified(runner, expected, is_tree, **info):
    """One turn, in which request r has r right drafts. Returns each request's tokens and logprobs."""
    parents, depths = (PARENTS, DEPTHS) if is_tree else ([-1, 0, 1, 2, 3], range(5))
    candidates, rows = [], []
    for request, tokens in enumerate([*expected, expected[0]]):
        is_right = [depth <= request and (node % 2 == 0 or not is_tree) for node, depth in enumerate(depths)]
        own = [tokens[depth - 1] + (not right) for depth, right in zip(depths, is_right, strict=True)]
        paths = [[]]
        for node in range(1, 5):
            paths.append([*paths[parents[node]], own[node]])
        candidates.append(own)
        rows += map(model, paths)
    tree = TreeVerifyBatch(on_device([parents] * MAX_BS), on_device([depths] * MAX_BS)) if is_tree else None
    tokens, lengths, logprobs = runner.run(torch.stack(rows), on_device(candidates), tree, **info)
    assert tokens.dtype == lengths.dtype == torch.int32 and tokens.min() >= 0 and lengths.min() >= 1
    lengths = lengths.tolist()[:3]
    return [
        [row[:length] for row, length in zip(each.view(MAX_BS, 5).tolist(), lengths, strict=False)]
        for each in (tokens, tokens if logprobs is None else logprobs)
    ]


@pytest.mark.parametrize("is_tree", [False, True], ids=["chain", "tree"])
def test_drafts_change_no_token(is_tree):
    runner, expected = ours(5), specified(KINDS, 5)
    admit(runner, KINDS)
    assert verified(runner, expected, is_tree)[0] == [each[: row + 1] for row, each in enumerate(expected)]
    if is_tree:
        paths = [[0, -1, -1, -1, -1], [0, 2, -1, -1, -1], [0, 2, 4, -1, -1], [0, -1, -1, -1, -1]]
        assert runner.backend.accepted_path(MAX_BS, 5).tolist() == paths
    runner.cache_lengths[[3, 2, 1]] += on_device([1, 2, 3])
    following = runner.run(torch.stack([model(each[: row + 1]) for row, each in enumerate(expected)]))[0]
    assert following.tolist() == [each[row + 1] for row, each in enumerate(expected)]


def masking(logits, vocab_mask):
    bits = (vocab_mask[:, :, None] >> torch.arange(32, device=DEVICE)).flatten(1) & 1
    logits.masked_fill_(bits == 0, -torch.inf)


def under_a_grammar(runner, is_tree):
    """The tokens and the logprobs of one verification, and of one sample after it."""
    kinds = [{"temperature": 0}] * 3
    mask = torch.full((MAX_BS * 5, VOCAB_SIZE // 32), -1, dtype=torch.int32, device=DEVICE)
    mask[:, 1:], mask[:5, 0] = 0x5555, 0xF0
    admit(runner, kinds)
    tokens, logprobs = verified(
        runner, specified(kinds, 5), is_tree, vocab_mask=mask, apply_vocab_mask=masking
    )
    later = runner.run(torch.stack([model([])] * 2), vocab_mask=mask[4:6], apply_vocab_mask=masking)
    return [*tokens, later[0].tolist()], [*itertools.chain(*logprobs), *later[2].tolist()]


@pytest.mark.parametrize("is_tree", [False, True], ids=["chain", "tree"])
def test_verified_tokens_and_logprobs_under_a_grammar_are_tokenspeeds(is_tree):
    tokens, logprobs = under_a_grammar(ours(5, enable_output_logprobs=True), is_tree)
    their_tokens, their_logprobs = by_stock(
        under_a_grammar, "triton", 5, is_tree, enable_output_logprobs=True
    )
    assert tokens == their_tokens and list(map(len, tokens)) == [1, 2, 3, 2]
    assert logprobs == pytest.approx(their_logprobs, abs=1e-4)


def test_draft_probabilities_are_found_by_pool_index_and_the_sentinel_rejects():
    runner = ours(3, enable_speculative_sampling=True)
    admit(runner, [{"temperature": 0.5}, {"top_k": 100}, {}])
    pools = runner.backend.speculative_sampling_pools()
    assert [pools.temperature[3], pools.top_k[2], pools.seed[3]] == [0.5, 100, -1]
    # Under flat logits, the first request's drafts were less likely to the drafter than to the model.
    probs = torch.full((MAX_BS + 2, 3, VOCAB_SIZE), 3.0, device=DEVICE)
    probs[3], probs[2] = 1e-3, torch.eye(VOCAB_SIZE)[200]
    logits, candidates = torch.zeros(9, VOCAB_SIZE, device=DEVICE), on_device([[0, 200, 200]] * 3)
    tokens, lengths, _ = runner.run(logits, candidates, draft_probs=probs)
    assert (lengths.tolist(), tokens[:2].tolist()) == ([3, 1, 1], [200, 200])
    plain = ours()
    admit(plain, [{}] * 3)
    assert tokens[6] == plain.run(logits[:3])[0][2]


@pytest.mark.parametrize("crashes", [False, True])
def test_nans_are_never_drawn_and_are_reported_at_a_later_step(crashes, monkeypatch, caplog):
    monkeypatch.setenv("CI", str(crashes))
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    runner, logits = (
        ours(enable_nan_detection=True),
        torch.full((MAX_BS, VOCAB_SIZE), torch.nan, device=DEVICE),
    )
    admit(runner, KINDS)
    logits[0, 77], logits[1] = 0, 0
    tokens = runner.run(logits)[0].tolist()
    assert (tokens[0], tokens[2]) == (77, 0)

    def two_more_steps():
        for _ in range(2):
            admit(runner, KINDS)

    if crashes:
        with pytest.raises(ValueError, match=r"NaN in the logits.* 2 rows"):
            two_more_steps()
    else:
        two_more_steps()
        assert caplog.text.count("in 2 rows") == 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"repetition_penalty": 0.0}, "repetition_penalty"),
        ({"temperature": torch.nan}, "temperature"),
        ({"logit_bias": dict.fromkeys(map(str, range(2000)), 1.0)}, "logit_bias"),
        ({"thinking_budget": 0}, "thinking_budget cannot be applied"),
    ],
)
def test_a_request_that_the_engine_could_not_admit_is_refused_at_the_door(fields, named):
    with pytest.raises(ValueError, match=named):
        SamplingParams(**fields).verify(4000)


def test_a_trainers_order_of_sums_is_refused():
    with pytest.raises(Unsupported, match="--logprob-order megatron"):
        ours(enable_output_logprobs=True, logprob_order="megatron")


@pytest.mark.gpu
@pytest.mark.parametrize("width", [1, 5])
def test_one_graph_serves_every_request(width):
    options = {"enable_output_logprobs": True, "enable_nan_detection": True}
    logits = torch.stack([model([row]) for row in range(MAX_BS * width)])
    candidates = on_device([[1] * width] * MAX_BS)
    tree = TreeVerifyBatch(on_device([PARENTS] * MAX_BS), on_device([DEPTHS] * MAX_BS)) if width > 1 else None
    recorded, eager, graph = ours(width, **options), ours(width, **options), torch.cuda.CUDAGraph()
    recorded.run(logits, candidates, tree)
    with torch.cuda.graph(graph):
        replayed = recorded.run(logits, candidates, tree)
    for names, kinds in (("abc", KINDS), ("def", KINDS[::-1])):
        for runner in (recorded, eager):
            admit(runner, kinds, names)
        graph.replay()
        expected = eager.run(logits, candidates, tree)
        assert [each.tolist() for each in replayed] == [each.tolist() for each in expected]
