from vllm.logger import init_logger

# vLLM prints only the loggers that lie below its own.
logger = init_logger("vllm.sampling_core")
