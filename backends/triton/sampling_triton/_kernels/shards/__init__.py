"""The kernels that take the place of `finish` on a shard. docs/shards.md has the protocol that they follow.

After the scan, `offer` writes the first message. `settle` finds the finalists among all offers, and writes
the sums. `decide` draws. Each launch has a program for each position of each row, and leaves *notes* for the
next.
"""
