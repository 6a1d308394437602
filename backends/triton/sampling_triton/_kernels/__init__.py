"""The kernels. A step is two launches: `scan` summarises every chunk of 32 logits, and `finish` draws."""
