"""The interface grows without an older backend breaking, or ignoring anything in silence."""

import dataclasses

import pytest
import torch
from plugin_site import plugin_site, plugin_source
from recording_backend import RecordingBackend

from sampling_core import (
    INTERFACE_VERSION,
    Capabilities,
    Request,
    Sampler,
    SamplingParams,
    Unsupported,
    _offer,
)
from sampling_core.backend import CONVENTIONS, Conventions


@pytest.mark.parametrize("version", range(1, INTERFACE_VERSION + 1))
def test_a_backend_for_any_version_so_far_is_taken(version, tmp_path):
    with plugin_site(tmp_path) as site:
        site.install("acme", plugin_source("acme", interface_version=version))
        assert Sampler("acme", vocab_size=2).backend_name == "acme"


def test_a_later_preset_is_refused_unless_the_backend_names_it(recorded, monkeypatch):
    monkeypatch.setitem(CONVENTIONS, "later", Conventions(bias_after_penalties=True))
    with pytest.raises(Unsupported, match="backend 'recording' does not support conventions='later'"):
        recorded(conventions="later")
    monkeypatch.setattr(
        RecordingBackend, "capabilities", Capabilities(options=("log",), conventions=("later",))
    )
    assert recorded(conventions="later")[1].config.conventions.bias_after_penalties


def test_a_later_parameter_is_refused_unless_it_is_off_or_the_backend_has_its_feature(recorded, monkeypatch):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class LaterParams(SamplingParams):
        later: int = dataclasses.field(default=0, metadata={"feature": "novelty"})

    monkeypatch.setattr(_offer, "SamplingParams", LaterParams)
    sampler, backend = recorded()
    sampler.prepare_step([Request("a", LaterParams())])
    with pytest.raises(
        Unsupported, match="'recording' does not support later: it lacks the feature 'novelty'"
    ):
        sampler.prepare_step([Request("a", LaterParams(later=1))])
    assert len(backend.plans) == 1

    monkeypatch.setattr(
        RecordingBackend, "capabilities", Capabilities(options=("log",), features=("novelty",))
    )
    sampler, backend = recorded()
    sampler.prepare_step([Request("a", LaterParams(later=1))])
    assert len(backend.plans) == 1


@pytest.mark.parametrize(
    ("lack", "call"),
    [
        ({"logprobs": False}, lambda sampler: sampler.prepare_step([Request(0, SamplingParams(logprobs=0))])),
        ({"max_rows": 1}, lambda sampler: sampler.prepare_step([None, None])),
        ({"capture": False}, lambda sampler: sampler.capture(torch.zeros(1, 64))),
        ({"max_vocab_size": 63}, None),
    ],
)
def test_every_check_reads_the_instances_capabilities(recorded, monkeypatch, lack, call):
    build = RecordingBackend.__init__

    def build_with_less(self, config):
        build(self, config)
        self.capabilities = dataclasses.replace(self.capabilities, **lack)

    monkeypatch.setattr(RecordingBackend, "__init__", build_with_less)
    with pytest.raises(Unsupported, match="backend 'recording'"):
        call(recorded()[0])
