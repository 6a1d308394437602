"""FlashInfer's, TokenSpeed's and vLLM's samplers, run from their wheels without installing them."""
