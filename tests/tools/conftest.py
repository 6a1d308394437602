import json
from dataclasses import dataclass

import pytest
import tokenizers
import torch
import transformers

from sampling_tools import main

TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}"
    "{{ raise_exception('system must be first') }}{% endif %}"
    "{{ message.role }}:{{ message.content }}|{% endfor %}assistant:"
)


def byte_tokenizer(template):
    """Token b is byte b, and token 256 ends a text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {"<end>": 256}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


def save_model(config, folder, template=None, special=()):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny random models, with a context of 64 tokens and logits wider than the vocabulary."""
    # Large weights make the logits depend strongly on the context, so that a wrong cache shows.
    common = {"vocab_size": 272, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.3}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2}
    attention = {"num_attention_heads": 4, "max_position_embeddings": 64}
    grouped = {"intermediate_size": 32, "num_key_value_heads": 2}
    llama = {**common, **sizes, **attention, **grouped}
    longrope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    configs = {
        "chat": transformers.LlamaConfig(**llama),
        "plain": transformers.GPT2Config(**common, **sizes, **attention),
        "sliding": transformers.MistralConfig(**llama, sliding_window=6),
        "recurrent": transformers.MambaConfig(**common, **sizes),
        # Its token 257 is special, and does not end a text.
        "special": transformers.GPT2Config(**common, **sizes, **attention),
        "thinking": transformers.GPT2Config(**common, **sizes, **attention),
        # The positions of these depend on the length, and change at 16 tokens or at the context's end.
        "longrope": transformers.Phi3Config(
            **llama, pad_token_id=None, original_max_position_embeddings=16, rope_scaling=longrope
        ),
        "dynamic": transformers.LlamaConfig(**llama, rope_scaling={"rope_type": "dynamic", "factor": 4.0}),
        "tuned": transformers.Llama4TextConfig(
            **llama,
            head_dim=8,
            intermediate_size_mlp=32,
            moe_layers=[],
            no_rope_layers=[1, 0],
            floor_scale=16,
            attn_scale=2.0,
        ),
        "offset": transformers.RobertaConfig(
            **common, **sizes, **attention, intermediate_size=32, is_decoder=True
        ),
    }

    class Folders(dict):
        """Each model is made when it is first asked for. Any other name is a folder already."""

        def __missing__(self, name):
            if name not in configs:
                return name
            template = TEMPLATE if name == "chat" else None
            special = {"special": ["<turn>"], "thinking": ["<think>", "</think>"]}.get(name, [])
            self[name] = save_model(configs[name], tmp_path_factory.mktemp(name), template, special)
            return self[name]

    return Folders()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def results(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    @property
    def choices(self):
        return [choice for result in self.results for choice in result["choices"]]


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def generate(command, models):
    def run(*arguments, model="chat"):
        fixed = ["--model", models[model], "--device", "cpu", "--max-tokens", 12]
        return command("generate", *fixed, *arguments)

    return run


@pytest.fixture
def schema_file(tmp_path):
    def save(contents, encoding="utf-8"):
        text = contents if isinstance(contents, str) else json.dumps(contents, indent=1)
        (tmp_path / "schema.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return tmp_path / "schema.json"

    return save


@pytest.fixture
def run_requests(generate, tmp_path):
    """Runs a list of requests, or the bytes of a file."""

    def run(requests, *arguments, **options):
        if not isinstance(requests, bytes):
            requests = "".join(json.dumps(request) + "\n" for request in requests).encode()
        (tmp_path / "requests.jsonl").write_bytes(requests)
        return generate("--requests", tmp_path / "requests.jsonl", *arguments, **options)

    return run
