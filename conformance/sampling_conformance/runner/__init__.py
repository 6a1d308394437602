"""Runs cases on a backend, in worker processes or under pytest, and reports the results."""
