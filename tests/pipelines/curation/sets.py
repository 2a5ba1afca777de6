"""Random texts, brute-force answers for them, and a stand-in for the driver."""

import pickle
import random
from types import SimpleNamespace

import pyarrow as pa

from draftline.pipelines.curation.blocks import read_verdicts
from draftline.pipelines.store.locations import Location


class Killed(BaseException):
    pass


class Whole:
    """Rows cut into units of `size`. Tasks are pickled, and run in a random order, as on a cluster."""

    def __init__(self, folder, size, **columns):
        count = len(next(iter(columns.values())))
        names = {"id": [f"r{n}" for n in range(count)], "index": pa.array([0] * count, pa.int32())}
        self.table = pa.table(names | {"failure": pa.nulls(count, pa.string())} | columns)
        starts = range(0, count, size)
        self.units = [SimpleNamespace(number=n, start=start, rows=size) for n, start in enumerate(starts)]
        self.scratch = Location.parse(folder)

    def read(self, unit):
        return self.table.slice(unit.start, unit.rows)

    def map(self, function, items):
        function, order = pickle.loads(pickle.dumps(function)), random.sample(range(len(items)), len(items))
        results = {n: function(pickle.loads(pickle.dumps(items[n]))) for n in order}
        return [results[n] for n in range(len(items))]

    def decide(self, function, *arguments):
        function(self, self.read, *arguments)
        return pa.concat_tables(read_verdicts(self.scratch, unit) for unit in self.units).to_pylist()


def random_words(rng, count):
    return [f"w{rng.randrange(5000)}" for _ in range(count)]


def edited(rng, words, edits):
    words = list(words)
    for place in rng.sample(range(len(words)), edits):
        words[place] = f"x{rng.randrange(10**6)}"
    return words


def families(seed, count, length=120):
    """Texts of which most are edits of an earlier one, so that there are copies, near misses and long chains."""
    rng, texts = random.Random(seed), []
    for _ in range(count):
        is_edit = texts and rng.random() < 0.7
        texts.append(edited(rng, rng.choice(texts), rng.randrange(7)) if is_edit else random_words(rng, length))
    rng.shuffle(texts)
    return [" ".join(words) for words in texts]


def shingles(text, size=5):
    words = text.split()
    return {tuple(words[start : start + size]) for start in range(max(1, len(words) - size + 1))}


def jaccard(left, right):
    both = len(left & right)
    return both / (len(left) + len(right) - both)
