"""The quick profile fails every broken backend, and passes the sound one that they are made from."""

import dataclasses
import math

import pytest
import torch
from broken_backends import BROKEN
from broken_base import SoundBackend
from broken_engine_backends import BROKEN_FOR_ENGINES
from broken_ordered_backends import BROKEN_IN_ORDER, SoundOrderedBackend

from sampling_conformance.cases import all_cases
from sampling_conformance.cases._fuzzing import run as fuzz_run
from sampling_conformance.cases._fuzzing.requests import Scope, requests
from sampling_conformance.runner.case_run import run_case
from sampling_conformance.spec.incident import given_fields
from sampling_conformance.spec.mismatch import Mismatch
from sampling_core import BackendEntry, Capabilities, DeviceInfo, SamplingParams, ThinkingMarkers, _registry

QUICK = [case for case in all_cases() if case.profile == "quick"]
FUZZING = [case for case in QUICK if case.name.startswith("fuzz/")]
FIXED = [case for case in QUICK if case not in FUZZING]
SLOT_FUZZING = [case for case in all_cases() if case.name.startswith("fuzz/slots")]
DRAFT_FUZZING = [case for case in all_cases() if case.name.startswith("fuzz/drafts")]
ORDERED_FUZZING = [case for case in all_cases() if case.name.startswith("fuzz/") and "2.10" in case.clauses]

# These need a large vocabulary, a hash that is one in millions, or a near-tie that only a fixed case may
# refuse to excuse.
BEYOND_FUZZING = [
    "IdsIn16Bits",
    "LargestHashGivesInfiniteNoise",
    "NoiseIsCoarseWhereItWins",
    "TopPWithoutItsMargin",
]


class Minimal(SoundBackend):
    capabilities = Capabilities(
        bitmask=False, bad_words=False, logprobs=False, logit_dtypes=("bfloat16",), max_rows=2
    )


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    sound = {"sound": SoundBackend, "engines": SoundOrderedBackend, "minimal": Minimal}
    for name, backend in (BROKEN | BROKEN_FOR_ENGINES | BROKEN_IN_ORDER | sound).items():
        entry = BackendEntry(
            name=name, interface_version=2, probe=lambda device: DeviceInfo("cpu"), load=lambda b=backend: b
        )
        monkeypatch.setitem(
            _registry._registrations(), name, [_registry._Registration(name, __name__, entry)]
        )
    monkeypatch.setattr(fuzz_run, "SHRINK_SECONDS", 0)


def first_failure(cases, backend, seed=0):
    results = (run_case(case, backend, "quick", seed) for case in cases)
    return next((result for result in results if result.outcome == "failed"), None)


def assert_caught(cases, backend):
    failure = first_failure(cases, backend)
    assert failure is not None, f"{backend} passed"
    # By a wrong output: a crash would only show that the broken backend has a second fault.
    assert failure.message.startswith("clause "), failure.message


def test_there_are_enough_broken_backends():
    assert len(BROKEN) >= 15
    assert len(BROKEN.keys() - BEYOND_FUZZING) >= 10


@pytest.mark.parametrize(
    ("backend", "cases"),
    [("sound", QUICK), ("engines", FIXED + SLOT_FUZZING[:1] + DRAFT_FUZZING[:2]), ("minimal", FUZZING)],
    ids=["first", "all", "few"],
)
def test_a_sound_backend_passes_whichever_features_it_offers(backend, cases):
    results = [run_case(case, backend, "quick", 0) for case in cases]
    assert {result.name: result.message for result in results if result.outcome == "failed"} == {}
    assert {result.outcome for result in results if result.name.startswith("fuzz/")} == {"passed"}


@pytest.mark.parametrize("backend", sorted(BROKEN.keys() - BEYOND_FUZZING))
def test_fuzzing_alone_catches(backend):
    assert_caught(FUZZING, backend)


@pytest.mark.parametrize("backend", BEYOND_FUZZING)
def test_a_fixed_case_catches(backend):
    assert_caught(FIXED, backend)


@pytest.mark.parametrize("backend", BROKEN_FOR_ENGINES)
def test_a_fault_in_an_engine_call_is_caught_by_a_quick_case_that_needs_its_feature(backend):
    feature = BROKEN_FOR_ENGINES[backend].feature
    # No case needs "device_counts", since other backends have the same histories counted on the host.
    assert_caught(
        [
            case
            for case in FIXED
            if feature in case.needs.features
            or (feature == "device_counts" and case.name.startswith("token_tables."))
        ],
        backend,
    )


@pytest.mark.parametrize("backend", BROKEN_FOR_ENGINES)
def test_fuzzing_alone_catches_a_fault_in_an_engine_call(backend):
    is_drafting = BROKEN_FOR_ENGINES[backend].feature in ("trees", "draft_probs", "draw")
    assert_caught(DRAFT_FUZZING if is_drafting else SLOT_FUZZING, backend)


@pytest.mark.parametrize("backend", BROKEN_IN_ORDER)
def test_a_fault_in_an_ordered_stage_is_caught_by_a_quick_case_that_needs_its_feature(backend):
    assert_caught(
        [case for case in FIXED if BROKEN_IN_ORDER[backend].feature in case.needs.features], backend
    )


@pytest.mark.parametrize("backend", BROKEN_IN_ORDER)
def test_fuzzing_alone_catches_a_fault_in_an_ordered_stage(backend):
    assert_caught(sorted(ORDERED_FUZZING, key=lambda case: case.needs.vocab_size), backend)


@pytest.mark.parametrize(
    ("backend", "clauses"),
    [
        ("EveryWindowIsEmpty", {"2.7"}),
        ("MarkersAreSoughtInTheWindow", {"2.10"}),
        ("WindowLacksTheDrafts", {"8", "8.1", "8.2"}),
        ("DraftsHoldNoMarkers", {"8", "8.1", "8.2"}),
    ],
)
def test_each_tour_has_a_batch_in_which_its_stage_matters(backend, clauses):
    own = [case for case in FIXED if BROKEN_IN_ORDER[backend].feature in case.needs.features]
    tours = [case for case in own if ".hold_" in case.name and clauses & set(case.clauses)]
    assert len(tours) >= 4
    for case in tours:
        assert_caught([case], backend)


def test_every_engine_feature_has_a_broken_backend_and_is_refused_by_name_where_it_is_lacking():
    features = set(SoundOrderedBackend.capabilities.features)
    assert {backend.feature for backend in (BROKEN_FOR_ENGINES | BROKEN_IN_ORDER).values()} == features
    for feature in features - {"device_counts"}:
        case = next(case for case in FIXED if case.needs.features == (feature,))
        result = run_case(case, "sound", "quick", 0)
        assert result.outcome == "unsupported" and f"lacks the feature {feature!r}" in result.message


def test_a_fault_among_slots_is_shrunk_to_a_program_that_shows_it(monkeypatch):
    monkeypatch.setattr(fuzz_run, "SHRINK_SECONDS", math.inf)
    source = first_failure(SLOT_FUZZING, "RepeatedSlotsAllDraw").notes[0].partition("\n")[2]
    assert len(source.partition("shadow = ShadowedSlotSampler(")[2].splitlines()) in range(4, 9), source
    with pytest.raises(Mismatch):
        exec(source, {})
    exec(source.replace("RepeatedSlotsAllDraw", "engines"), {})


@pytest.mark.parametrize("backend", ["SlotKeepsItsAllowList", "GraphIgnoresNewPenalties"])
def test_a_fault_that_needs_earlier_calls_is_shrunk_to_a_program_that_shows_it(backend, monkeypatch):
    monkeypatch.setattr(fuzz_run, "SHRINK_SECONDS", math.inf)
    source = first_failure(FUZZING, backend).notes[0].partition("\n")[2]
    calls = source.partition("shadow = ")[2].splitlines()[1:]
    assert 3 <= len(calls) <= 6, source
    with pytest.raises(Mismatch):
        exec(source, {})
    exec(source.replace(backend, "sound"), {})


def test_a_fault_in_thinking_comes_with_a_script_that_has_the_markers():
    script = first_failure([case for case in FIXED if "2.10" in case.clauses], "BudgetIsOneTooLarge").script
    with pytest.raises(Mismatch, match=r"clause 2\.10"):
        exec(script, {})
    exec(script.replace("BudgetIsOneTooLarge", "engines"), {})


def test_the_fuzzing_draws_every_parameter():
    """A new one goes into `parameters` in _fuzzing/requests.py, and its feature into a sound backend."""
    sizes = {"vocab_size": 40, "width": 40, "max_requests": 1, "max_rows": 1}
    scope = Scope(
        **sizes,
        dtype=torch.float32,
        capabilities=SoundOrderedBackend.capabilities,
        thinking=ThinkingMarkers([0], [1]),
    )
    drawn, examples = set(), fuzz_run.SeededExamples("every parameter")
    for _ in range(100):
        examples.run(lambda draw: drawn.update(given_fields(draw(requests(scope, 0)).params)))
    assert drawn == {field.name for field in dataclasses.fields(SamplingParams)}


def test_the_seed_alone_decides_the_fuzzing_and_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, again, other = (first_failure(FUZZING, "TopPKeepsOneTooMany", seed) for seed in (1, 1, 2))
    assert dataclasses.replace(first, seconds=0) == dataclasses.replace(again, seconds=0)
    assert first.message != other.message
    assert not list(tmp_path.iterdir())


def test_the_guards_catch_scratch_space_that_is_sized_for_fewer_rows_than_the_logits(monkeypatch):
    state = pytest.importorskip("sampling_triton._state").State
    scratch_for = state.scratch_for

    def for_one_row(self, programs):
        scratch = scratch_for(self, programs)
        return scratch._replace(start=scratch.start.new_empty(scratch.size))

    monkeypatch.setattr(state, "scratch_for", for_one_row)
    case = next(case for case in QUICK if case.name == "bounds.token_ids_may_have_fewer_rows_than_the_logits")
    assert "guard bytes overwritten by a recorded propose" in first_failure([case], "triton").message
