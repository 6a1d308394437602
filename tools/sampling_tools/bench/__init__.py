"""What `sampling-core bench` runs. docs/performance.md gives the method."""
