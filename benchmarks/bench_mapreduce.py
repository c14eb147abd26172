"""M1: word count with the same Python functions. M2: the lyrics analyses. M3: memory for 20M keys."""

import math
import multiprocessing
import operator
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import polars as pl

import rowmill as rm
from benchmarks.harness import Result, added_memory, race
from examples import lyrics
from tests.mapreduce.songs import VOCABULARY, analyse, write_songs

WORKERS = 2
SPAWN = multiprocessing.get_context("spawn")


@contextmanager
def dask_bag():
    """Dask bag on processes that stay alive, as ours do."""
    import dask.bag

    with (
        ProcessPoolExecutor(WORKERS, SPAWN) as pool,
        dask.config.set({"scheduler": "processes", "pool": pool, "chunksize": 1}),
    ):
        yield dask.bag


def words_of(line):
    for word in line.split():
        yield word, 1


def count_lines(lines, pairs_of=words_of, reduce=operator.add):
    counts = {}
    for line in lines:
        for word, count in pairs_of(line):
            counts[word] = reduce(counts[word], count) if word in counts else count
    return counts


def count_on_pool(pool, lines):
    size, counts = -(-len(lines) // (4 * WORKERS)), {}
    for part in pool.imap(count_lines, (lines[start : start + size] for start in range(0, len(lines), size))):
        for word, count in part.items():
            counts[word] = counts.get(word, 0) + count
    return counts


def add_pair(total, pair):
    return total + pair[1]


def m1(folder, count=600_000):
    words = pl.Series([f"word{number}" for number in range(50_000)])
    drawn = words.gather(np.random.default_rng(0).zipf(1.3, 12 * count) % len(words))
    lines = drawn.reshape((count, 12)).arr.join(" ").to_list()
    case = f"word count, {12 * count:,} words"
    with rm.MapReduce(WORKERS, quiet=True) as ours, SPAWN.Pool(WORKERS) as pool, dask_bag() as bag:
        pairs = bag.from_sequence(lines, npartitions=4 * WORKERS).map(words_of).flatten()
        counts = pairs.foldby(operator.itemgetter(0), add_pair, 0, operator.add, 0)
        runs = {"rowmill": lambda: ours.by_key(words_of, operator.add, lines)}
        yield race(f"{case}, against Dask", 2, runs | {"Dask bag": lambda: dict(counts.compute())}, operator.eq)
        yield race(f"{case}, against a Pool", 1, runs | {"Pool": lambda: count_on_pool(pool, lines)}, operator.eq)


def sum_songs(lines):
    songs = distinct = total = 0
    for line in lines:
        if line[0] not in "#%":
            counts = line.replace(":", ",").split(",")[3::2]
            songs, distinct, total = songs + 1, distinct + len(counts), total + sum(map(int, counts))
    return songs, distinct, total


def index_songs(lines):
    tracks = defaultdict(list)
    for line in lines:
        if line[0] not in "#%":
            fields = line.replace(":", ",").split(",")
            track = fields[0]
            for index in fields[2::2]:
                tracks[index].append(track)
    return tracks


def join_indexes(parts):
    tracks = defaultdict(list)
    for part in parts:
        for index, more in part.items():
            tracks[index] += more
    return tracks


def m2(folder, count=240_000):
    path = folder / "songs.txt"
    write_songs(path, count)
    songs = rm.read(path, format="mxm")
    stats, totals, tracks = analyse(path)
    assert lyrics.top(songs, 50) == totals.most_common(50)
    for word in ("corazón", "word4000"):
        found = subprocess.check_output([sys.executable, lyrics.__file__, path, "grep", word], text=True)
        assert found.split() == tracks[word]

    def our_index():
        index = rm.collect()
        lyrics.index(songs, index)
        return index.frame

    def same_stats(*answers):
        return all(math.isclose(answer[name], stats[name]) for answer in answers for name in stats)

    def same_index(ours, theirs):
        return theirs == tracks and ours.height == len(tracks) and all(tracks[w] == t for w, t in ours.iter_rows())

    with dask_bag() as bag:
        lines = bag.read_text(path, blocksize=path.stat().st_size // (2 * WORKERS) + 1)

        def dask_stats():
            parts = lines.map_partitions(lambda part: [sum_songs(part)]).compute()
            songs, distinct, total = map(sum, zip(*parts, strict=True))
            return {"songs": songs, "words": total, "mean_distinct": distinct / songs, "mean_total": total / songs}

        def dask_index():
            parts = lines.map_partitions(lambda part: [index_songs(part)]).compute()
            return {VOCABULARY[int(index) - 1]: found for index, found in join_indexes(parts).items()}

        runs = {"rowmill": lambda: lyrics.stats(songs), "Dask bag": dask_stats}
        yield race(f"lyrics statistics, {count:,} songs", 10, runs, same_stats)
        yield race(f"reverse index, {count:,} songs", 10, {"rowmill": our_index, "Dask bag": dask_index}, same_index)


_MANY_KEYS = """
import operator
pairs_of, numbers = lambda n: [(f"key {{n % 20_000_000}}", n)], range(21_000_000)
{}
print(len(groups), sum(groups.values()), groups["key 5"], groups["key 19999999"])
"""
_GROUPING = {
    "rowmill": """
import rowmill as rm
with rm.MapReduce(2) as pool:
    groups = pool.by_key(pairs_of, operator.add, numbers)""",
    "a loop over a dict": """
def group(groups):
    for number in numbers:
        for key, value in pairs_of(number):
            groups[key] = groups[key] + value if key in groups else value
    return groups
groups = group({})""",
}


def m3(folder):
    """The ratio is of memory, which varies little. So each side runs once, as a whole process with its workers."""
    answers, peaks, figures = set(), {}, {}
    for name, grouping in _GROUPING.items():
        with added_memory() as peaks[name]:
            start = time.perf_counter()
            answers.add(subprocess.check_output([sys.executable, "-c", _MANY_KEYS.format(grouping)]))
            seconds = time.perf_counter() - start
        figures[name] = f"{seconds:.1f} s (once) and {peaks[name].megabytes:.0f} MB"
    if len(answers) > 1:
        raise SystemExit("M3: rowmill and the loop disagree")
    ours, theirs = (peak.megabytes for peak in peaks.values())
    yield Result("by_key, 20M distinct keys, peak memory", figures, ours / theirs, 1, at_most=True)


ROWS = {"M1": m1, "M2": m2, "M3": m3}
