"""Parses lines of `track_id,mxm_id,index:count,...` in one pass."""

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, inlined, kernel

# The columns of `records`. Ends count from the start of the block's own output.
START, END, FAULT, TRACK_END, MXM_END, PAIRS_END = range(6)
FINE, NO_IDS, NOT_A_PAIR, OUTSIDE, TWICE, OTHER_VOCABULARY = range(6)
_LINE_FEED, _RETURN, _SPACE, _HASH, _PERCENT, _COMMA, _ZERO, _COLON = b"\n\r #%,0:"
_MOST_DIGITS = 18


@inlined
def _byte(data: NDArray[np.uint8], at: int) -> int:
    return np.int64(data[np.uint64(at)])  # type: ignore[return-value]


@inlined
def _ends_line(byte: int) -> bool:
    return (byte == _LINE_FEED) | (byte == _RETURN)


@inlined
def _line_end(data: NDArray[np.uint8], at: int) -> int:
    while not _ends_line(_byte(data, at)):
        at += 1
    return at


@inlined
def _past_spaces(data: NDArray[np.uint8], at: int) -> int:
    while _byte(data, at) == _SPACE:
        at += 1
    return at


@inlined
def _number(data: NDArray[np.uint8], at: int) -> tuple[int, int]:
    """The number that starts here, or -1, and the place after it."""
    start, value = at, 0
    while np.uint64(data[np.uint64(at)] ^ _ZERO) < np.uint64(10):
        value = 10 * value + (_byte(data, at) ^ _ZERO)
        at += 1
    return (value if 0 < at - start <= _MOST_DIGITS else -1), at


@inlined
def _copy_field(data: NDArray[np.uint8], at: int, copies: NDArray[np.uint8], end: int) -> tuple[int, int]:
    while data[at] != _COMMA and not _ends_line(_byte(data, at)):
        copies[end] = data[at]
        at, end = at + 1, end + 1
    return at, end


@inlined
def _holds(data: NDArray[np.uint8], at: int, line: NDArray[np.uint8]) -> bool:
    if _line_end(data, at) - at != len(line):
        return False
    same = 0
    while same < len(line) and data[at + same] == line[same]:
        same += 1
    return same == len(line)


@kernel(interpret=30_000)
def parse_songs(
    data: Const[np.uint8],
    vocabulary_line: Const[np.uint8],
    last_song: NDArray[np.int64],
    records: NDArray[np.int64],
    track_ids: NDArray[np.uint8],
    mxm_ids: NDArray[np.uint8],
    words: NDArray[np.uint32],
    counts: NDArray[np.int64],
) -> int:
    """Returns the number of records. `data` ends with a line end, and `last_song` has a -1 for each word.

    A record with a fault adds no pairs. Word numbers start at 0.
    """
    at = record = track_end = mxm_end = pairs = 0
    while at < len(data):
        start = at = _past_spaces(data, at)
        first = _byte(data, at)
        if _ends_line(first) or first == _HASH or (first == _PERCENT and _holds(data, at, vocabulary_line)):
            at = _line_end(data, at) + 1
            continue
        first_pair, fault = pairs, OTHER_VOCABULARY if first == _PERCENT else FINE
        at, track_end = _copy_field(data, at, track_ids, track_end)
        if at > start and _byte(data, at) == _COMMA:
            at, mxm_end = _copy_field(data, at + 1, mxm_ids, mxm_end)
            if data[at - 1] == _COMMA or _has_colon(data, at):
                fault = fault or NO_IDS
        else:
            fault = fault or NO_IDS
        while fault == FINE and _byte(data, at) == _COMMA:
            index, after = _number(data, _past_spaces(data, at + 1))
            if _byte(data, after) != _COLON:
                at = _past_spaces(data, at + 1)  # Fine only if the comma ends the line.
                fault = FINE if _ends_line(_byte(data, at)) else NOT_A_PAIR
                break
            count, at = _number(data, after + 1)
            at = _past_spaces(data, at)
            if index < 0 or count < 0:
                fault = NOT_A_PAIR
            elif not 0 < index <= len(last_song):
                fault = OUTSIDE
            elif last_song[np.uint64(index - 1)] == record:
                fault = TWICE
            else:
                last_song[np.uint64(index - 1)] = record
                words[np.uint64(pairs)], counts[np.uint64(pairs)] = index - 1, count
                pairs += 1
        if fault == FINE and not _ends_line(_byte(data, at)):
            fault = NOT_A_PAIR
        at, pairs = _line_end(data, at), pairs if fault == FINE else first_pair
        records[record, START], records[record, END], records[record, FAULT] = start, at, fault
        records[record, TRACK_END], records[record, MXM_END], records[record, PAIRS_END] = track_end, mxm_end, pairs
        record += 1
    return record


@inlined
def _has_colon(data: NDArray[np.uint8], end: int) -> bool:
    """Whether the field that ends here looks like a pair, as when an id before it is missing."""
    end -= 1
    while data[end] != _COMMA and data[end] != _COLON:
        end -= 1
    return bool(data[end] == _COLON)
