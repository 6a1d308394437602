"""The exception for a wrong output."""

from .incident import Incident


class Mismatch(AssertionError):
    """An output that the specification does not accept."""

    def __init__(self, clause: str, subject: str, actual: object, expected: object) -> None:
        super().__init__(clause, subject, actual, expected)
        self.clause = clause
        self.subject = subject
        self.actual = actual
        self.expected = expected
        self.context: dict[str, str] = {}
        """Further lines for the message, such as the row and its request. Callers add them as it passes."""
        self.incident: Incident | None = None
        """The row, if one row was wrong."""

    def __str__(self) -> str:
        details = {"actual": self.actual, "expected": self.expected, **self.context}
        lines = [f"  {name + ':':<10}{value}" for name, value in details.items()]
        return "\n".join([f"clause {self.clause}: wrong {self.subject}", *lines])


def require_equal(clause: str, subject: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Mismatch(clause, subject, actual, expected)
