"""The kernels. docs/architecture.md defines their terms, and docs/triton.md says what each file does.

A step is two launches: `scan` summarises every chunk of 32 logits, and `finish` draws. Start with those two.
Clause numbers refer to docs/semantics.md.
"""
