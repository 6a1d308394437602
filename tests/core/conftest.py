import pytest
from plugin_site import plugin_site, plugin_source

from sampling_core import Sampler


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Builds a sampler on the recording backend, and returns both."""

    def build(vocab_size=64, max_requests=4, kind=Sampler, **arguments):
        log = []
        sampler = kind(
            "recording",
            vocab_size=vocab_size,
            max_requests=max_requests,
            backend_options={"log": log},
            **arguments,
        )
        return sampler, log[0]

    with plugin_site(tmp_path_factory.mktemp("site")) as site:
        site.install("recording", plugin_source("recording"))
        yield build
