import pytest
from hypothesis import given
from hypothesis import strategies as st

from sampling_core._cli._text_stream import TextStream


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces(stream, tokens):
    released = []
    for token in tokens:
        released.append(stream.push(token, may_stop=True))
        if stream.stopped:
            break
    return [*released, stream.finish(may_stop=True)]


@given(st.binary() | st.text().map(str.encode), st.text(min_size=1))
def test_the_pieces_add_up_to_the_decoded_text(data, prompt):
    assert "".join(pieces(TextStream(decode, prompt.encode(), ()), data)) == decode(data)


@given(st.text("ab\u00e9"), st.text("ab\u00e9", min_size=1, max_size=4))
def test_nothing_from_the_stop_text_on_is_released(text, stop):
    stream = TextStream(decode, b"x", [stop])
    assert "".join(pieces(stream, text.encode())) == text.partition(stop)[0]
    assert stream.stopped == (stop in text)


@pytest.mark.parametrize(
    ("text", "released"),
    [("a\u20acb", ["a", "", "", "\u20ac", "b", ""]), ("ENxE", ["", "", "ENx", "", "E"])],
)
def test_text_is_held_no_longer_than_it_must_be(text, released):
    assert pieces(TextStream(decode, b"x", ["END"]), text.encode()) == released


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    words = ["", " one", " two"]
    stream = TextStream(lambda tokens: "".join(words[token] for token in tokens).lstrip(), [1, 0], ())
    assert "".join(pieces(stream, [2, 0, 1])) == " two one"
