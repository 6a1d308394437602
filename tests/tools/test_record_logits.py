"""What the recorder of real logits writes, with a tiny random model in the real one's place."""

import sys

import pytest
import record_logits
import torch
import transformers

from sampling_tools.bench.recording import read_recording


@pytest.fixture
def record(models, monkeypatch, tmp_path):
    for name, value in {"MODEL": models["chat"], "SHORTEST_HISTORY": 20, "LONGEST_HISTORY": 40}.items():
        monkeypatch.setattr(record_logits, name, value)

    def run(*flags):
        monkeypatch.setattr(
            sys, "argv", ["record_logits.py", *map(str, ["--output", tmp_path / "out", *flags])]
        )
        record_logits.main()
        return tmp_path / "out"

    return run


def test_each_row_follows_from_its_history_and_the_rows_go_round_the_texts(record, models):
    path = record("--rows", 10)
    saved, model = torch.load(path), transformers.AutoModelForCausalLM.from_pretrained(models["chat"])
    texts = [list(text.encode()) for text in record_logits.texts_of_python().values()]
    assert [len(ids) for ids in read_recording(path).histories] == [20] * 4 + [30, 30, 40, 40, 40, 40]
    for row, history in enumerate(saved["histories"]):
        assert [*history, saved["tokens"][row]] == texts[row % 4][: len(history) + 1]
        right = model(torch.tensor([history])).logits[0, -1]
        assert torch.allclose(saved["logits"][row].float(), right, atol=0.05)


def test_mistakes_are_named(record, tmp_path, capsys):
    (tmp_path / "short").write_text("too few tokens")
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    for flags, complaint in [
        (["--rows", 2, "--texts", tmp_path / "short"], "short has 14 tokens, and 2 rows need 22"),
        (["--texts", tmp_path / "binary"], "is not text in UTF-8"),
        (["--texts", tmp_path / "none"], "cannot read"),
        (["--rows", 100], "a text gives at most 21 rows"),
    ]:
        with pytest.raises(SystemExit):
            record(*flags)
        assert complaint in capsys.readouterr().err
