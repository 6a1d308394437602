"""The specification as code: its float64 twin, the judge of a backend's outputs, and the shadowed sampler."""
