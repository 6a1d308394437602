"""docs/semantics.md as code. Each module builds on those before it.

- `twin` computes the right results for one row, in float64. A new parameter or clause begins there.
  It takes its noise from `noise`, and what depends on a history's order from `sequences`.
- `near_ties` works out what rounding may change in that row.
- `judge` accepts a backend's outputs for the row, or raises `Mismatch`.
- `live_requests` keeps the host's copy of a sampler's requests, and `result_checks` judges a whole batch.
- `shadowed_calls` puts these around each call of a real sampler, and `shadow` adds its way to admit requests.
"""
