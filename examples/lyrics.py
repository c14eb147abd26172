"""Four analyses of song lyrics in the musiXmatch format.

python examples/lyrics.py FILE stats
python examples/lyrics.py FILE grep WORD
python examples/lyrics.py FILE top N
python examples/lyrics.py FILE index -o OUT
"""

import argparse
import json
import sys

import polars as pl

import rowmill as rm

WORDS, COUNTS = pl.col("words"), pl.col("counts")


def stats(songs):
    totals = rm.collect()
    rm.Pusher().always(
        WORDS.list.len().alias("distinct"),
        COUNTS.list.sum().alias("total"),
        rm.aggregate(
            totals,
            songs=pl.len(),
            words=pl.col("total").sum(),
            mean_distinct=pl.col("distinct").mean(),
            mean_total=pl.col("total").mean(),
        ),
    ).push(songs)
    return totals.frame.row(0, named=True)


def grep(songs, word):
    rm.Pusher().only_if(WORDS.list.contains(word), rm.write("-", "track_id", header=False)).push(songs)


def for_each_word():
    """A job with one row for each word of each song."""
    return (
        rm.Pusher()
        .only_if(WORDS.list.len() == 0, rm.stop())
        .always(pl.col("track_id").cast(pl.Categorical))  # Each copy of an id then takes four bytes.
        .always(rm.explode("words", "counts"), WORDS.alias("word"))
    )


def top(songs, n):
    totals = rm.collect()
    for_each_word().always(rm.aggregate(totals, by="word", count=COUNTS.sum())).push(songs)
    return totals.frame.sort("count", "word", descending=[True, False]).head(n).rows()


def index(songs, output):
    for_each_word().always(rm.aggregate(output, by="word", tracks=pl.col("track_id"))).push(songs)


def main():
    parser = argparse.ArgumentParser(description="Analyses of song lyrics in the musiXmatch format.")
    parser.add_argument("file")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("stats", help="count the songs and their words")
    commands.add_parser("grep", help="list the tracks that hold a word").add_argument("word")
    commands.add_parser("top", help="list the commonest words").add_argument("n", type=int)
    commands.add_parser("index", help="write each word's tracks").add_argument("-o", "--output", required=True)
    arguments = parser.parse_args()

    songs = rm.read(arguments.file, format="mxm")
    if arguments.command == "stats":
        print(json.dumps(stats(songs)))
    elif arguments.command == "grep":
        grep(songs, arguments.word)
    elif arguments.command == "top":
        for word, count in top(songs, arguments.n):
            print(word, count, sep="\t")
    else:
        index(songs, arguments.output)


if __name__ == "__main__":
    try:
        main()
    except rm.RowmillError as error:
        sys.exit(str(error))
