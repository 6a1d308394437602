"""What `sampling-core checkup` runs. docs/tt-card.md is its guide."""
