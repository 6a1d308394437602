"""Synthetic logits for comparisons with other samplers."""

import numpy as np


def random_row(rng, vocab_size):
    return rng.normal(0, 2, vocab_size).astype(np.float32)


def peaked_row(rng, vocab_size):
    """Like a model's: a few tokens hold most of the probability."""
    row = random_row(rng, vocab_size)
    head = rng.choice(vocab_size, 32, replace=False)
    row[head] = np.log(vocab_size) + 4 - 1.5 * np.log(np.arange(1, 33)) + rng.normal(0, 0.3, 32)
    return row


def leaders(row, count):
    """The best tokens: only penalties and biases on these can change a draw."""
    return np.argsort(-row, kind="stable")[:count].tolist()


def repetitive_history(rng, vocab_size, length):
    """Pieces of up to 40 tokens, of which most are copies of earlier ones."""
    few, history = rng.choice(vocab_size, rng.choice([3, 8, vocab_size]), replace=False), []
    while len(history) < length:
        start = rng.integers(len(history) + 1)
        history += [*rng.choice(few, rng.integers(1, 4)).tolist(), *history[start : start + rng.integers(41)]]
    return history[:length]
