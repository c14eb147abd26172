"""Which functions count as the same job."""

import pytest

from rowmill.engine.function_identity import describe_function

SCRIPT = """
import dataclasses, enum, functools, logging, random, re, threading
import numpy as np, pandas as pd, polars as pl
from random import choice

RATE = 2
WORDS = {"fig", "plum", None, "pear"}
PATTERN = re.compile("a+")
WEIGHTS = np.zeros(5000); WEIGHTS[2500] = 1.5
TABLE = pl.DataFrame({"v": [0] * 500 + [11] + [0] * 500})
FRAME = pd.DataFrame({"v": ["x"] * 500 + ["pandas"] + ["x"] * 500})
LOOK_UP = {word: 12 for word in WORDS}.get
LOCK, LOG = threading.Lock(), logging.getLogger("job")
UNUSED = random.random()

class Colour(enum.Enum):
    RED = 13

@dataclasses.dataclass
class Model:
    bias: int
    def score(self):
        return self.bias + 14

@functools.lru_cache
def helper(n):
    return helper(n - 1) if n else 15

def make(shift, model):
    def function(row, scale=16):
        used = RATE, WORDS, PATTERN, WEIGHTS, TABLE, FRAME, LOOK_UP, LOCK, LOG, Colour, choice
        return {**row, "v": shift + scale + model.score() + helper(2) + len(used), "in": row["k"] in {"a", "b", "c"}}
    return function

function = make(17, Model(18))
"""


def identity(script):
    namespace = {"__name__": "__main__"}
    exec(script, namespace)
    return describe_function(namespace["function"])


@pytest.mark.parametrize(
    "change",
    [
        *[(str(number), "99") for number in range(11, 19)],
        ("RATE = 2", "RATE = 2.0"),
        ("plum", "lime"),
        ("a+", "a*"),
        ("1.5", "2.5"),
        ('"pandas"', '"other"'),
        ("shift + scale", "shift - scale"),
    ],
)
def test_any_change_that_the_function_can_see_makes_another_job(change):
    assert identity(SCRIPT.replace(*change)) != identity(SCRIPT)


def test_comments_and_unused_values_do_not():
    assert identity("# A comment.\n\n" + SCRIPT) == identity(SCRIPT)


def test_digest_is_unchanged_by_resolving_lazy_imports_and_annotations():
    namespace = {"__name__": "__main__"}
    script = """
lazy import colorsys
class Model:
    bias: int
function = lambda: (colorsys.ONE_THIRD, Model.__annotations__)
"""
    exec(script, namespace)
    digest_before_call = describe_function(namespace["function"])
    namespace["function"]()
    assert describe_function(namespace["function"]) == digest_before_call
