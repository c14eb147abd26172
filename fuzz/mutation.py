"""Random edits of a byte string."""

from collections.abc import Sequence
from random import Random

MAX_INPUT_BYTES = 1024
_BOUNDARY_BYTES = b"\x00\x01\x7f\x80\xff"


def mutate_input(corpus: Sequence[bytes], words: Sequence[bytes], random: Random) -> bytes:
    """Return an input of `corpus` after one to four edits, which may insert `words` or parts of other inputs."""
    data = bytearray(random.choice(corpus))
    for _ in range(random.randint(1, 4)):
        fragment = _choose_fragment(corpus, words, random)
        start = random.randint(0, len(data))
        # Insert, overwrite, or replace a range of another length.
        replaced_length = random.choice([0, len(fragment), random.randint(1, 8)])
        data[start : start + replaced_length] = fragment
    return bytes(data[:MAX_INPUT_BYTES])


def _choose_fragment(corpus: Sequence[bytes], words: Sequence[bytes], random: Random) -> bytes:
    other_input = random.choice(corpus)
    start = random.randint(0, len(other_input))
    spliced = other_input[start : start + random.randint(1, 32)]
    word = random.choice(words) if words else b""
    boundary_byte = bytes([random.choice(_BOUNDARY_BYTES)])
    return random.choice([b"", random.randbytes(1), boundary_byte, word, spliced, spliced * random.randint(2, 16)])
