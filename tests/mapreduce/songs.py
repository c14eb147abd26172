"""Made-up files in the musiXmatch format, and the plain loop that reads them."""

from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

ACCENTED = ["i", "corazón", "été", "über", "não", "любовь", 'd"or']
VOCABULARY = [*ACCENTED, *(f"word{number}" for number in range(5000 - len(ACCENTED)))]


def write_songs(path, songs, seed=0):
    """Each has about 80 distinct words and 210 in all, drawn by Zipf's law."""
    random = np.random.default_rng(seed)
    weights = np.cumsum(1 / np.arange(1, len(VOCABULARY) + 1) ** 1.25)
    with Path(path).open("w", encoding="utf-8") as file:
        file.write(f"# Made-up songs, not lyrics.\n#   % starts the words\n%{','.join(VOCABULARY)}\n")
        for song in range(songs):
            draws = np.searchsorted(weights, random.random(random.integers(0, 420)) * weights[-1])
            indices, counts = np.unique(draws + 1, return_counts=True)
            pairs = map("{}:{}".format, indices.tolist(), counts.tolist(), strict=True)
            file.write(",".join([f"TR{song * 7919 % 1_000_003:016X}", str(song + 1), *pairs]) + "\n")
            if song % 1000 == 999:
                file.write("# A comment, with 1:2 in it\n")


def read_songs(path):
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        if line.startswith("%"):
            words = line[1:].split(",")
        elif not line.startswith("#"):
            track, _, *pairs = line.split(",")
            yield track, {words[int(index) - 1]: int(count) for index, count in (pair.split(":") for pair in pairs)}


def analyse(path):
    """The statistics, each word's total, and each word's tracks."""
    totals, tracks, songs = Counter(), defaultdict(list), 0
    for track, counts in read_songs(path):
        songs += 1
        for word, count in counts.items():
            totals[word] += count
            tracks[word].append(track)
    distinct, words = sum(map(len, tracks.values())), totals.total()
    stats = {"songs": songs, "words": words, "mean_distinct": distinct / songs, "mean_total": words / songs}
    return stats, totals, tracks
