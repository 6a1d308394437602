"""The parts of the `fuzz` cases, which run random sequences of calls and shrink those that fail."""
