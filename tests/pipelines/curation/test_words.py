import random
import re

import numpy as np
import pytest

from draftline.pipelines.curation.matchers import MinHash
from draftline.pipelines.curation.numbers import Numbers, numbers_differ
from draftline.pipelines.curation.words import SCHEME, batches, split_words


def hashes(text):
    return split_words([text]).hashes.tolist()


def test_words_are_those_of_a_regular_expression():
    word = re.compile(r"-?(?:(?<![a-zé])\.)?\d(?:[.,]?\d)*|[a-zé][a-zé\d]*|[+*(中文]")
    rng = random.Random(0)
    texts = ["".join(rng.choices("aé12 .,-+*(?\n中文", k=rng.randrange(30))) + " end" for _ in range(2000)]
    words = split_words(texts)
    expected = [word.findall(text) for text in texts]
    assert np.diff(words.offsets).tolist() == list(map(len, expected))
    pairs = set(zip([each for text in expected for each in text], words.hashes.tolist(), strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(words.hashes.tolist()))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("Janet\u2019s  DUCKS,\r\nlay eggs.", "janet's ducks lay eggs"),
        ("caf\u00e9 \uff11\uff12", "cafe\u0301 12"),
        ("Straße", "STRASSE"),
        ("\ufeffit is \u22123", "It is -3."),
        ("今天天气很好。", "今天 天气 很好"),
    ],
)
def test_case_spacing_and_punctuation_are_ignored(left, right):
    assert hashes(left) == hashes(right)


def test_what_changes_the_meaning_is_kept():
    texts = ["2+3", "2*3", "2/3", "2-3", "2 3", "23", "2.3", "(2+3)*4", "2+3*4", ".5", "5", "-5", "5%", "", "?", "!"]
    texts += ["👍", "👎", "papa", "papá", "a b", "b a", "ab"]
    assert len({tuple(hashes(text)) for text in texts}) == len(texts)


@pytest.mark.parametrize(
    ("left", "right", "differ"),
    [
        ("Ann has 3 pears and 5 figs", "Ann has 4 pears and 5 figs", True),
        ("Ann has 3 pears and 5 figs", "Ann has 5 pears and 3 figs", True),
        ("Ann has 3 pears. How many?", "Bob has 3 pears. How many?", False),
        ("Ann has three pears", "Ann has four pears", True),
        ("It fell to -3 degrees", "It fell to 3 degrees", True),
        ("Solve 2x = 8", "Solve 3x = 8", True),
        ("Sort 1 2 3 4 5 6 7 8 9", "Sort 1 2 3 4 6 5 7 8 9", True),
        ("小明有3个苹果", "小明有5个苹果", True),
        ("小明有三个苹果", "小明有五个苹果", True),
        ("Ann has 3 pears and 5 figs", "Question 12. Ann has 3 pears and 5 figs (2 marks)", False),
    ],
)
def test_numbers_differ_only_where_one_stands_for_another(left, right, differ):
    numbers = Numbers.of(split_words([left, right]))
    assert numbers_differ(numbers, 0, numbers, 1) == numbers_differ(numbers, 1, numbers, 0) == differ


def test_the_hashes_change_only_with_the_scheme():
    keys = MinHash(0.8).keys(["The tide turns 2.5 hours after noon, 潮水 or not."])
    assert (SCHEME, keys.shape) == (1, (1, 17))
    assert keys[0, [0, 15, 16]].tolist() == [11310871753584523136, 16857802590322824043, 16393123624903854602]


def test_batches_cover_every_text_once():
    lengths = [0, 5, 3_000_000, 0, 700_000, 700_000, 1]
    assert [length for batch in batches(lengths) for length in lengths[batch]] == lengths
    assert len(list(batches(lengths))) > 2
    assert not list(batches([]))
