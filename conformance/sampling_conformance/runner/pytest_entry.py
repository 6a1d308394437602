"""The suite as pytest tests, one for each case."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from sampling_core import InvalidParams, SamplingError

from ..cases import all_cases
from ..cases._case import Case, Profile
from .case_run import OpenBackend, explain
from .report import command_for, failure_heading, failure_text
from .selection import select

if TYPE_CHECKING:
    import pytest


class BackendTests:
    """Subclass this under a name that begins with `Test`, and set `backend`. Each case becomes a test.

    A case that is unsupported or unavailable is skipped, with the reason. If the backend cannot be opened,
    every test fails. The cases run in pytest's own process, on a device that stays open between them.
    """

    backend: ClassVar[str] = ""
    """The name under which the backend is registered."""
    device: ClassVar[Any] = None
    """Whatever `Sampler` takes as its `device`."""
    profile: ClassVar[Profile] = "quick"
    seed: ClassVar[int] = 0
    patterns: ClassVar[Sequence[str]] = ()
    """Names of cases, parts of names, or globs. Without any, the whole profile runs."""
    allow_skips: ClassVar[bool] = True
    """False makes a skip a failure, for a backend that is meant to offer everything."""

    # The open backend, or why it could not be opened. Each subclass gets its own in its first test.
    _opened: ClassVar[OpenBackend | str | None] = None

    def pytest_generate_tests(self, metafunc: "pytest.Metafunc") -> None:
        if not self.backend:
            raise InvalidParams(f"{type(self).__name__} must set `backend` to the name of a backend")
        if metafunc.function.__name__ == "test_case":
            cases = select(all_cases(), self.profile, self.patterns)
            metafunc.parametrize("case", cases, ids=[f"{self.backend}-{case.name}" for case in cases])

    def test_case(self, case: Case, tmp_path: Path) -> None:
        import pytest  # The package does not depend on pytest, so only a running test may import it.

        opened = self._open_once()
        if isinstance(opened, str):
            pytest.fail(opened, pytrace=False)
        result = opened.run(case, self.profile, self.seed, data_folder=tmp_path)
        if result.outcome == "failed":
            result.command = command_for(case.name, self.backend, self.device, self.profile, self.seed)
            pytest.fail(f"{failure_heading(self.backend, result)}\n{failure_text(result)}", pytrace=False)
        if result.outcome != "passed":
            reason = f"{result.outcome}: {result.message}"
            if self.allow_skips:
                pytest.skip(reason)
            pytest.fail(f"{reason} (and allow_skips is False)", pytrace=False)

    @classmethod
    def teardown_class(cls) -> None:
        opened, cls._opened = cls._opened, None
        if isinstance(opened, OpenBackend):
            opened.close()

    @classmethod
    def _open_once(cls) -> OpenBackend | str:
        if cls._opened is None:
            try:
                cls._opened = OpenBackend(cls.backend, cls.device)
            except SamplingError as error:
                cls._opened = str(error)
            except Exception as error:
                cls._opened = explain(error)
        return cls._opened
