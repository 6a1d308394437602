"""`sampling-core generate`: a small engine on a Hugging Face model, as a demonstration and a test bench."""
