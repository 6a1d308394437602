"""`sampling-core generate`: a small inference engine around the sampler. Start reading at `command.run`.

A request takes these forms in turn:

1. An `Entry` is one JSON value from the file of requests, with its line number (request_file.py).
2. An `Order` is that request merged with the flags, and checked without the model (order.py).
3. A `Job` is an order whose prompt and parameters are in the model's tokens (job.py).
4. A `Completion` is one of a job's `n` sequences while it is generated (completion.py).

engine.py runs completions as a continuous batch, and speculation.py runs them with a draft model.
text_output.py and json_output.py print them.
"""
