"""Loads a Hugging Face model, and turns prompts into its tokens."""

import functools
import logging
import os
import warnings
from typing import Any

import torch

from sampling_core import InvalidParams

from ..terminal import FAILURE, CommandError, counted, stderr_console
from .order import Chat, Prompt

_CHARACTERS_AT_A_TIME = 2**15
"""The characters of a long text that are tokenized at a time, to count its tokens."""


class LanguageModel:
    """A causal language model with its tokenizer. It is on the CPU until `network` is moved."""

    def __init__(self, name: str, dtype: str, flag: str = "--model") -> None:
        _check_folder(flag, name)
        self.name = name
        with stderr_console().status(f"Loading {name}" + ("" if os.path.isdir(name) else _MAY_DOWNLOAD)):
            self.network, self.tokenizer = _load(name, getattr(torch, dtype))
        config = self.network.config.get_text_config()
        known = set(self.tokenizer.get_vocab().values())
        # Many models round their logits up to a width that suits the hardware; those columns have no text.
        self.vocab_size: int = min(config.vocab_size, max(known) + 1)
        added = self.tokenizer.added_tokens_decoder
        special = {*self.tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        self.textless: dict[int, str] = {
            token: self.tokenizer.convert_ids_to_tokens(token) if token in known else ""
            for token in range(self.vocab_size)
            if token not in known or (token in special and not self.decode([token]))
        }
        """The tokens that `decode` leaves out, each with its name, such as "<|im_end|>", if it has one."""
        limit = getattr(config, "max_position_embeddings", None)
        self.context_limit: int | None = limit if limit and limit > 0 else None
        ends = self.network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.end_tokens: list[int] = sorted({end for end in ends if end in range(self.vocab_size)})

    def prompt_tokens(self, prompt: Prompt, system: str | None, use_template: bool) -> list[int]:
        """Text goes as a user's message if there is a chat template; token ids go as they are."""
        if isinstance(prompt, tuple):
            if system is not None:
                raise InvalidParams("--system cannot be added to a prompt of token ids")
            return list(prompt)
        if isinstance(prompt, list):
            return self._chat_tokens("messages", prompt, system)
        if system is not None or (use_template and self.tokenizer.chat_template):
            field = "prompt" if system is None else "--system"
            return self._chat_tokens(field, [{"role": "user", "content": prompt}], system)
        return self.encode("prompt", prompt, add_special_tokens=True)

    def spellings(self, word: str) -> list[list[int]]:
        """The tokens of `word` at the start of a text, and after a space."""
        bare = word.lstrip()
        return [self.encode("a word of bad_words", text) for text in (bare, " " + bare)]

    def decode(self, tokens: list[int]) -> str:
        """The text of `tokens`, in which special tokens have none."""
        return str(
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """The text of each token id on its own. Special tokens have theirs."""
        alone = [[token] for token in range(self.vocab_size)]
        return list(self.tokenizer.batch_decode(alone, clean_up_tokenization_spaces=False))

    def label(self, token: int) -> str:
        """A token's text for display, or its vocabulary entry if it is not a whole character."""
        text = str(self.tokenizer.decode([token], clean_up_tokenization_spaces=False))
        return str(self.tokenizer.convert_ids_to_tokens(token)) if "\ufffd" in text or not text else text

    def _chat_tokens(self, field: str, chat: Chat, system: str | None) -> list[int]:
        if not self.tokenizer.chat_template:
            raise InvalidParams(f"{field} needs a chat template, and {self.name} has none")
        if system is not None and chat[0]["role"] != "system":
            chat = [{"role": "system", "content": system}, *chat]
        try:
            text = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A template is the model's own code, and raises what it likes.
            raise InvalidParams(f"the model's chat template refuses {field}: {summary_of(error)}") from None
        return self.encode("messages" if field == "messages" else "prompt", text)

    def encode(self, field: str, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenize `text`, but refuse one that is far too long after reading only its first part.

        A tokenizer needs over 100 bytes of memory for each character, so a huge text could exhaust it.
        """
        if self.context_limit is not None and len(text) > _CHARACTERS_AT_A_TIME:
            count = 0
            for start in range(0, len(text), _CHARACTERS_AT_A_TIME):
                count += len(self.tokenizer.encode(text[start : start + _CHARACTERS_AT_A_TIME]))
                if count > 2 * self.context_limit:  # Twice, since cutting the text adds tokens.
                    raise InvalidParams(
                        f"{field} has {len(text):,} characters, which leaves no room in the model's context "
                        f"of {self.context_limit} tokens"
                    )
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens))


_MAY_DOWNLOAD = " (its first use downloads it)"


def _check_folder(flag: str, name: str) -> None:
    if os.path.isfile(name):
        raise CommandError(f"{flag} takes a name or a folder, and {name} is a file")
    if os.path.isdir(name):
        if not os.path.exists(os.path.join(name, "config.json")):
            raise CommandError(f"{flag}: the folder {name} has no config.json, so it is not a model")
    elif os.path.isabs(name) or name.startswith((".", "~")) or name.count("/") > 1:
        raise CommandError(f"{flag}: there is no folder {name}")


def _load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    transformers = _quiet_transformers()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, the tokenizers and each file format have errors of their own.
        not_found = isinstance(error, OSError) and not os.path.isdir(name)
        advice = "\nCheck the name and the network, or give a folder." if not_found else ""
        raise CommandError(f"cannot load {name}: {summary_of(error)}{advice}", status=FAILURE) from None
    # transformers only warns of these two, and goes on with random weights or an empty vocabulary.
    if missing := sorted(report["missing_keys"]):
        lack = f"its files lack {counted(len(missing), 'weight')}, such as {missing[0]}"
        raise CommandError(f"cannot load {name}: {lack}", status=FAILURE)
    if set(tokenizer.get_vocab().values()) <= set(tokenizer.all_special_ids):
        raise CommandError(f"cannot load {name}: it has no tokenizer files", status=FAILURE)
    return network, tokenizer


def _quiet_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise CommandError(
            f"generate needs transformers ({error}): run `pip install '.[hf]'` in sampling-core's folder",
            status=FAILURE,
        ) from None
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
    return transformers


def summary_of(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
