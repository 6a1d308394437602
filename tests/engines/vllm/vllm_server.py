"""Runs the real `vllm serve` on the CPU and on loopback, for a model that is built on the spot."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import torch
from peers import vllm_on_cpu

NAME = "model"
START_UP_SECONDS = 600


def build_model(folder):
    """A tiny Llama with random weights, in which every byte is a token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {text: id for id, text in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    chat = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=chat
    ).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, bos_token_id=None, eos_token_id=256, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


class Server:
    def __init__(self, port, log):
        self.root, self._log = f"http://127.0.0.1:{port}", log
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.root}/v1", api_key="none", max_retries=0, timeout=300, http_client=direct
        )

    @property
    def log(self):
        return self._log.read_text()

    def complete(self, prompt, max_tokens=6, stream=False, **fields):
        body = {"return_token_ids": True, "return_tokens_as_token_ids": True, **fields}
        return self.client.completions.create(
            model=NAME, prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=body
        )

    def metric(self, name):
        text = self.client.get(f"{self.root}/metrics", cast_to=str)
        return float(re.search(rf"^vllm:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)[1])


@contextlib.contextmanager
def serve(folder, model, backend, *arguments):
    """Raises RuntimeError, with the log, if the server stops while it starts. An empty `backend` is stock."""
    # vLLM finds the CPU's stand-ins as a plugin, in each of its processes.
    shim = folder / "vllm_on_cpu-1.dist-info"
    shim.mkdir()
    (shim / "METADATA").write_text("Name: vllm-on-cpu\nVersion: 1\n")
    (shim / "entry_points.txt").write_text("[vllm.general_plugins]\non_cpu = peers.vllm_on_cpu:adapt\n")
    environment = {
        **os.environ,
        **vllm_on_cpu.ENVIRONMENT,
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(vllm_on_cpu.__file__).parents[1])]),
        "SAMPLING_CORE_BACKEND": backend,
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", model, f"--served-model-name={NAME}"),
        *("--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager", "--max-logprobs=-1"),
        *("--max-model-len=128", "--max-num-seqs=16", "--max-num-batched-tokens=48", "--block-size=32"),
        *(f"--kv-cache-memory-bytes={2**28}", "--no-enable-prefix-caching", "--generation-config=vllm"),
        *('--compilation-config={"custom_ops": ["none"]}', *arguments),
    ]
    server = Server(port, folder / "server.log")
    with open(folder / "server.log", "w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + START_UP_SECONDS
        while "Application startup complete" not in server.log:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vllm serve did not start:\n{server.log[-8000:]}")
            time.sleep(0.2)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
