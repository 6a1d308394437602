"""The cases, one module for each area of the specification. Each lists its own in `CASES`."""
