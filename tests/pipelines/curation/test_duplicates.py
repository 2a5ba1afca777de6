import itertools
import random

import boto3
import numpy as np
import pyarrow as pa
import pytest
from moto.server import ThreadedMotoServer

from draftline.errors import RefusedError
from draftline.pipelines.curation.duplicates import find_duplicates
from draftline.pipelines.curation.matchers import Exact, MinHash
from draftline.pipelines.curation.neighbours import find_neighbours
from draftline.pipelines.curation.ranking import rank_rows
from draftline.pipelines.store import locations
from tests.conftest import FAKE_AWS
from tests.pipelines.curation.sets import Killed, Whole, edited, families, jaccard, random_words, shingles


def originals(verdicts):
    return [verdict["duplicate_of"] and int(verdict["duplicate_of"][1:]) for verdict in verdicts]


def dedup(folder, texts, matcher=None, size=50):
    return originals(Whole(folder, size, text=texts).decide(find_duplicates, matcher or MinHash(0.8)))


def vectors(values):
    return pa.array([list(map(float, each)) for each in values], pa.list_(pa.float32()))


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.7, 0.8, 0.9])
def test_minhash_against_brute_force(tmp_path, threshold):
    texts = families(int(threshold * 10), 500)
    sets = list(map(shingles, texts))
    verdicts = Whole(tmp_path, 100, text=texts).decide(find_duplicates, MinHash(threshold))
    found = originals(verdicts)
    for row, original in enumerate(found):
        if original is not None:
            assert original < row and found[original] is None
            assert verdicts[row]["similarity"] == jaccard(sets[row], sets[original]) >= threshold
    close = [(a, b) for a, b in itertools.combinations(range(500), 2) if jaccard(sets[a], sets[b]) >= threshold + 0.1]
    assert len(close) > 50
    assert not [(a, b) for a, b in close if found[a] is None and found[b] is None]


def test_later_rows_change_no_earlier_verdict(tmp_path):
    texts = families(7, 300)
    assert dedup(tmp_path / "all", texts)[:200] == dedup(tmp_path / "first", texts[:200])


def test_a_scratch_folder_on_s3(tmp_path, small_blocks, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        address = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        for name, value in (FAKE_AWS | {"AWS_ENDPOINT_URL_S3": address}).items():
            monkeypatch.setenv(name, value)
        boto3.Session().client("s3", endpoint_url=address).create_bucket(Bucket="curation")
        texts = families(8, 120)
        assert dedup("s3://curation/scratch", texts) == dedup(tmp_path, texts) != [None] * 120
    finally:
        server.stop()


def test_pairs_are_found_in_a_crowd_made_from_one_template(tmp_path):
    rng = random.Random(1)
    template = random_words(rng, 170)  # any two texts have a similarity of 0.73
    texts = [template + random_words(rng, 30) for _ in range(600)]
    copies = [[*words[:-10], *random_words(rng, 10)] for words in texts[200:400]]  # 0.9
    found = dedup(tmp_path, [" ".join(words) for words in texts + copies])
    assert found[:600] == [None] * 600
    assert sum(original == row for row, original in enumerate(found[600:], 200)) >= 198


def test_copies_of_a_dropped_row_keep_only_their_first(tmp_path):
    rng = random.Random(2)
    first = random_words(rng, 100)
    middle, last = first[:92] + random_words(rng, 8), random_words(rng, 8)
    texts = [" ".join(words) for words in [first, *[middle] * 40, *[last + middle[8:]] * 40]]
    assert dedup(tmp_path, texts) == [None, *[0] * 40, None, *[41] * 39]


def test_problems_that_differ_only_in_numbers_are_both_kept(tmp_path):
    story = " ".join(random_words(random.Random(3), 200))
    texts = [f"{story} She sold {count} eggs." for count in [*range(100), 57]]
    assert dedup(tmp_path / "a", texts) == [*[None] * 100, 57]
    assert dedup(tmp_path / "b", texts, MinHash(0.8, numbers_must_match=False)) == [None, *[0] * 100]


def test_short_texts_and_scripts_without_spaces(tmp_path):
    chinese = "春天来了小河里的冰慢慢融化岸边的柳树长出新芽孩子们在草地上放风筝老人们坐在树下聊天远处传来鸟儿的歌声"
    texts = ["Yes", "No", "yes!", "", "", "?", chinese, chinese + "真好", chinese[::-1], "สวัสดีครับ", "สวัสดี ครับ"]
    assert dedup(tmp_path, texts) == [None, None, 0, None, 3, None, None, 6, None, None, 9]


def test_exact_compares_texts_as_they_are_written(tmp_path, small_blocks):
    texts = random.Random(4).choices([f"{word} {n}" for n in range(200) for word in ("a", "A")], k=700)
    firsts = [texts.index(text) for text in texts]
    assert dedup(tmp_path, texts, Exact()) == [first if first < row else None for row, first in enumerate(firsts)]


def test_a_failed_row_is_neither_dropped_nor_an_original(tmp_path):
    whole = Whole(tmp_path, 1, text=[None, "a", "a", "a"], failure=["null", "timeout", None, None])
    verdicts = whole.decide(find_duplicates, MinHash(0.8))
    assert originals(verdicts) == [None, None, None, 2]
    assert [verdict["failure"] for verdict in verdicts] == ["null", "timeout", None, None]


def test_embeddings_against_brute_force(tmp_path, small_blocks):
    rng = np.random.default_rng(5)
    points = (rng.normal(size=(40, 16))[rng.integers(40, size=600)] + rng.normal(size=(600, 16)) / 2).astype("f")
    directions = points / np.linalg.norm(points.astype("d"), axis=1, keepdims=True)
    cosines, expected = directions @ directions.T, []
    for row in range(600):
        expected.append(next((n for n in range(row) if expected[n] is None and cosines[row, n] >= 0.8), None))
    assert 100 < expected.count(None) < 400
    for size in (7, 600):
        whole = Whole(tmp_path / str(size), size, vector=vectors(points), text=[""] * 600)
        assert originals(whole.decide(find_neighbours, 0.8)) == expected


def test_equal_embeddings_match_at_1_unless_their_numbers_differ(tmp_path):
    whole = Whole(tmp_path, 2, vector=vectors([[0.1, 0.7, 0.3]] * 3), text=["add 2 eggs", "add 3 eggs", "add 3 eggs"])
    assert originals(whole.decide(find_neighbours, 1.0)) == [None, None, 1]


def test_embeddings_of_two_lengths_are_refused(tmp_path):
    with pytest.raises(RefusedError, match="of 1 and of 2"):
        Whole(tmp_path, 2, vector=vectors([[1], [1, 2]]), text=["", ""]).decide(find_neighbours, 0.8)


@pytest.mark.parametrize("decision", [(find_duplicates, MinHash(0.8)), (find_neighbours, 0.9), (rank_rows, 9, None)])
def test_verdicts_are_the_same_for_any_parts_and_after_20_kills(tmp_path, small_blocks, monkeypatch, decision):
    rng = random.Random(6)
    crowd = random_words(rng, 60)
    texts = families(6, 150, 60) + [" ".join(edited(rng, crowd, rng.randrange(3))) for _ in range(100)]
    rng.shuffle(texts)
    columns = {"text": texts, "vector": vectors(np.random.default_rng(6).normal(size=(250, 4)))}
    columns |= {"by": rng.choices(range(5), k=250), "per": rng.choices("ab", k=250)}
    expected = Whole(tmp_path / "whole", 250, **columns).decide(*decision)

    # An attempt dies just before it would publish one of 20 files, chosen from those that a whole run writes.
    Whole(tmp_path / "listed", 13, **columns).decide(*decision)
    files = sorted(path.relative_to(tmp_path / "listed") for path in (tmp_path / "listed").rglob("*") if path.is_file())
    fatal = {tmp_path / "killed" / file for file in rng.sample(files, 20)}
    whole, draft = Whole(tmp_path / "killed", 13, **columns), locations._local_draft

    def dying_draft(target, *arguments, **keywords):
        if target in fatal:
            fatal.remove(target)
            raise Killed
        return draft(target, *arguments, **keywords)

    monkeypatch.setattr(locations, "_local_draft", dying_draft)
    for _ in range(20):
        with pytest.raises(Killed):
            whole.decide(*decision)
    assert whole.decide(*decision) == expected
