"""The protocol of docs/shards.md. It is written for one row, and `lockstep.py` runs a batch of those."""
