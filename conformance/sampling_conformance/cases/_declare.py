"""Turns a module's functions into its `CASES`."""

from collections.abc import Callable
from typing import Any

from ._case import Case, Needs, Profile, Trial

Run = Callable[[Trial], None]


class CaseList(list[Case]):
    def add(
        self,
        *clauses: str,
        needs: Needs,
        variant: str = "",
        profile: Profile = "quick",
        runs_on: Callable[[Any], bool] | None = None,
    ) -> Callable[[Run], Run]:
        """A decorator. The case is named `module.function`, and `.variant` follows if there is one."""

        def declare(run: Run) -> Run:
            name = ".".join(filter(None, [run.__module__.rpartition(".")[2], run.__name__, variant]))
            self.append(
                Case(name=name, clauses=clauses, run=run, needs=needs, profile=profile, runs_on=runs_on)
            )
            return run

        return declare
