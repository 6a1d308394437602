"""The outcome of one case, run in this process."""

import sys
from contextlib import closing

import pytest
import torch
from runner_subjects import COUNTS, catalogue, one_step

from sampling_conformance import Mismatch
from sampling_conformance.cases._case import Case, Needs
from sampling_conformance.runner import refusals
from sampling_conformance.runner.case_run import OpenBackend, run_case
from sampling_conformance.runner.selection import select
from sampling_core import Capabilities, InvalidParams, Request, Sampler, SamplingParams, Unsupported
from sampling_torch_ref._backend import TorchRefBackend


def outcome_of(run, **needs):
    return run_case(
        Case(name="c", clauses=("1",), run=run, needs=Needs(**needs)), "torch_ref", "quick", 0, "cpu"
    )


def raising(error):
    def run(*arguments):
        raise error

    return run


def test_a_case_passes_with_its_counts_and_its_samplers_are_closed(monkeypatch):
    closed = []
    monkeypatch.setattr(TorchRefBackend, "close", lambda self: closed.append(self.config.vocab_size))
    result = outcome_of(one_step("c", 8).run)
    assert (result.outcome, result.steps, result.draws_compared, result.draws_excused) == ("passed", 1, 1, 0)
    assert closed == [8, 32]


def test_an_unknown_backend_is_unavailable():
    result = run_case(one_step("c", 8), "torchref", "quick", 0)
    assert result.outcome == "unavailable"
    assert "did you mean 'torch_ref'" in result.message


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda trial: trial.open(8), "compared nothing"),
        (raising(Unsupported("no top-k")), "does not declare unsupported: no top-k"),
        (raising(AssertionError("p is 1e-9")), "p is 1e-9"),
        (raising(KeyError(3)), "Traceback"),
        (lambda trial: sys.exit(0), "SystemExit"),
    ],
)
def test_what_is_not_a_pass_is_a_failure(run, message):
    result = outcome_of(run)
    assert result.outcome == "failed"
    assert message in result.message


@pytest.mark.parametrize(("kind", "outcome"), [("cpu", "passed"), ("cuda", "unavailable")])
def test_a_case_is_unavailable_on_a_device_that_it_does_not_run_on(kind, outcome):
    case = one_step("c", 8, runs_on=lambda device: device.type == kind)
    assert run_case(case, "torch_ref", "quick", 0, "cpu").outcome == outcome


def test_a_case_may_compare_by_its_own_means():
    assert outcome_of(lambda trial: setattr(trial, "checks", 1)).outcome == "passed"


def test_an_error_in_closing_fails_the_case(monkeypatch):
    monkeypatch.setattr(TorchRefBackend, "close", raising(RuntimeError("double free")))
    result = outcome_of(one_step("c", 8).run)
    assert result.outcome == "failed"
    assert "double free" in result.message


LEAST = Capabilities(
    features=COUNTS,
    bitmask=False,
    bad_words=False,
    logprobs=False,
    logit_dtypes=("bfloat16",),
    conventions=("vllm",),
    max_vocab_size=40,
    max_rows=4,
)
LACKS = [
    ({"features": ("capture",)}, "capture"),
    ({"features": ("bitmask",)}, "bitmask"),
    ({"features": ("bad_words",)}, "bad_words"),
    ({"features": ("logprobs",)}, "logprobs"),
    *(({"features": (name,)}, name) for name in ("device_rows", "positions", "min_tokens_yields")),
    *(({"features": (name,)}, name) for name in ("verify_packed", "kept", "score")),
    ({"logit_dtype": "float16"}, "float16"),
    ({"conventions": "tt-metal"}, "tt-metal"),
    ({"vocab_size": 41}, "at most 40"),
    ({"rows": 5}, "at most 4 rows"),
]


@pytest.mark.parametrize(("needs", "named"), LACKS)
def test_a_declared_lack_is_unsupported(monkeypatch, needs, named):
    monkeypatch.setattr(TorchRefBackend, "capabilities", LEAST)
    result = outcome_of(raising(AssertionError("the case ran")), **needs)
    assert result.outcome == "unsupported"
    assert named in result.message


def test_a_need_at_the_limit_is_run(monkeypatch):
    monkeypatch.setattr(TorchRefBackend, "capabilities", LEAST)
    result = outcome_of(
        raising(AssertionError("the case ran")), vocab_size=40, rows=4, logit_dtype="bfloat16"
    )
    assert "the case ran" in result.message


@pytest.mark.parametrize(("needs", "named"), LACKS[1:])
def test_a_declared_lack_that_is_accepted_fails(monkeypatch, needs, named):
    monkeypatch.setattr(Sampler, "capabilities", LEAST)
    result = outcome_of(raising(AssertionError("the case ran")), **needs)
    assert result.outcome == "failed"
    assert "accepted" in result.message


def test_a_refusal_must_name_the_feature(monkeypatch):
    monkeypatch.setattr(TorchRefBackend, "capabilities", LEAST)
    monkeypatch.setattr(Sampler, "capture", raising(Unsupported("no")))
    result = outcome_of(None, features=("capture",))
    assert result.outcome == "failed"
    assert "naming capture" in result.message


@pytest.mark.parametrize(("features", "outcome"), [((), "unsupported"), (("typical_p",), "passed")])
def test_a_case_may_need_a_feature_of_a_later_version(monkeypatch, features, outcome):
    monkeypatch.setattr(TorchRefBackend, "capabilities", Capabilities(features=features + COUNTS))
    monkeypatch.setitem(refusals._USES, "typical_p", raising(Unsupported("it lacks the feature 'typical_p'")))
    assert outcome_of(one_step("c", 8).run, features=("typical_p",)).outcome == outcome


def test_a_need_that_the_runner_cannot_try_fails_even_where_it_is_offered(monkeypatch):
    monkeypatch.setattr(TorchRefBackend, "capabilities", Capabilities(features=("typical_p",)))
    result = outcome_of(one_step("c", 8).run, features=("typical_p",))
    assert result.outcome == "failed"
    assert "refusals.py" in result.message


def third_row_of(call, vocab_size):
    """A case whose last row is the only one that a backend which forgets penalties gets wrong."""

    def run(trial):
        sampler = trial.open(vocab_size, conventions="tt-metal")
        penalised = SamplingParams(temperature=0.01, frequency_penalty=9, logit_bias={0: -float("inf")})
        sampler.prepare_step([Request("a"), None, Request("b", penalised, [1, 2], [3])])
        logits = torch.zeros(3, vocab_size + 2, dtype=torch.bfloat16)
        logits[:, 3], logits[:, 4], logits[:, 5], logits[:, -1] = 5, 1, torch.nan, torch.inf
        bitmask = torch.full((3, vocab_size // 32 + 1), -2, dtype=torch.int32)
        if call == "verify":
            sampler.verify(logits[:, None], torch.zeros(3, 0, dtype=torch.int32), bitmask[:, None])
        else:
            getattr(sampler, call)(logits, bitmask=bitmask)

    return Case(name=f"{call}/x", clauses=("2.5",), run=run)


def raised_by(script):
    with pytest.raises(Mismatch) as caught:
        exec(script, {})
    return str(caught.value).splitlines()[:3]


@pytest.mark.parametrize("vocab_size", [8, 5000])
@pytest.mark.parametrize("call", ["step", "propose", "verify", "apply_penalties"])
def test_the_script_fails_as_the_case_did_and_only_on_the_faulty_backend(
    monkeypatch, tmp_path, call, vocab_size
):
    prepare_step = TorchRefBackend.prepare_step

    def forgetful(self, plan):
        for settings in plan.settings.values():
            object.__setattr__(settings, "frequency_penalty", 0.0)
        prepare_step(self, plan)

    with monkeypatch.context() as patch, closing(OpenBackend("torch_ref", "cpu")) as backend:
        patch.setattr(TorchRefBackend, "prepare_step", forgetful)
        result = backend.run(third_row_of(call, vocab_size), "quick", 0, tmp_path)
        assert "row 2 of" in result.message
        assert raised_by(result.script) == result.message.splitlines()[:3]
    assert len(result.script) < 1000
    assert len(list(tmp_path.iterdir())) == (vocab_size > 8)
    exec(result.script, {})


def test_the_script_gives_sample_the_edited_logits(monkeypatch):
    def run(trial):
        sampler = trial.open(3)
        sampler.prepare_step([Request("a", SamplingParams(temperature=0))])
        sampler.sample(torch.tensor([[0.0, 0.1, 0.0]]), raw=torch.tensor([[0.0, 0.0, 1.0]]))

    sample = TorchRefBackend.sample
    monkeypatch.setattr(TorchRefBackend, "sample", lambda self, adjusted, raw: sample(self, raw, raw))
    result = outcome_of(run)
    assert raised_by(result.script) == result.message.splitlines()[:3]


def test_no_script_is_offered_for_a_row_that_passes_alone(monkeypatch):
    step = TorchRefBackend.step

    def wrong_in_a_batch(self, logits, *rest):
        return step(self, -logits if len(logits) > 1 else logits, *rest)

    monkeypatch.setattr(TorchRefBackend, "step", wrong_in_a_batch)
    result = outcome_of(one_step("c", 8).run)
    assert (result.outcome, result.script) == ("failed", "")
    assert "passes alone" in result.notes[-1]


@pytest.mark.parametrize(
    ("profile", "patterns", "names"),
    [
        ("quick", [], ["first", "abort", "hang", "wrong [it's long]", "words", "last"]),
        ("full", ["l*"], ["last", "leak"]),
        ("quick", ["last", "st"], ["first", "last"]),
        ("quick", ["wrong [it's long]"], ["wrong [it's long]"]),
    ],
)
def test_patterns_pick_cases(profile, patterns, names):
    assert [case.name for case in select(catalogue(), profile, patterns)] == names


def test_a_whole_name_picks_one_case():
    assert len(select([one_step("top", 8), one_step("top-k", 8)], "quick", ["top"])) == 1


@pytest.mark.parametrize(
    ("profile", "patterns", "message"),
    [
        ("quick", ["first", "leak"], "--profile full has one"),
        ("Full", [], "profile must be 'quick' or 'full', got 'Full'"),
        ("quick", "first", "patterns must be a list"),
    ],
)
def test_a_choice_that_is_mistaken_is_refused(profile, patterns, message):
    with pytest.raises(InvalidParams, match=message):
        select(catalogue(), profile, patterns)
