import pytest
from hypothesis import given
from hypothesis import strategies as st

from sampling_tools.generate.text_stream import TextStream


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces(stream, tokens):
    released = []
    for token in tokens:
        released.append(stream.push(token, may_stop=True))
        if stream.stopped:
            break
    return [*released, stream.finish(may_stop=True)]


BROKEN = st.lists(st.sampled_from(b"\xe2\x82\xac\xf0\x9f\xff"), min_size=8).map(bytes)


@given(st.binary() | BROKEN | st.text().map(str.encode), st.text(min_size=1))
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


@pytest.mark.parametrize("token", [256, 257, 0xFF, 0xE2], ids=["special", "empty", "invalid", "unfinished"])
def test_tokens_that_settle_no_text_are_each_decoded_a_few_times(token):
    decoded = []

    def counting_decode(tokens):
        decoded.append(len(tokens))
        return decode([each for each in tokens if each < 256])

    tokens = [token] * 4000 + list("\u20ac".encode())
    text = "".join(pieces(TextStream(counting_decode, b"x", (), {256: "<turn>"}), tokens))
    assert text == counting_decode(tokens)
    assert sum(decoded) < 20 * len(tokens)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<turn>", "ab"), ("b<turn>c", "a"), ("<turn>x", "abcd"), ("turn", "abcd"), ("bc", "a")],
)
def test_a_stop_text_may_spell_a_special_token_which_is_never_shown(stop, text):
    stream = TextStream(decode, b"x", [stop], {256: "<turn>"})
    assert "".join(pieces(stream, [*b"ab", 256, *b"cd"])) == text


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    words = ["", " one", " two"]
    stream = TextStream(lambda tokens: "".join(words[token] for token in tokens).lstrip(), [1, 0], ())
    assert "".join(pieces(stream, [2, 0, 1])) == " two one"
