import json

import numpy as np
import pyarrow.parquet as pq
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from draftline import JobConfig, run_job

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "How can I get better at playing the guitar?",
    "The film was dull, and far too long.",
    "What is the best way to improve my guitar playing?",
    "Ann has 3 pears and buys 5 more. How many pears does she have?",
    "Ann has 4 pears and buys 5 more. How many pears does she have?",
    "A warm, funny café in 東京. " * 8,
]


def test_real_encoders_match_their_libraries_and_a_paraphrase_is_dropped(tmp_path):
    lines = [json.dumps({"prompt": text}) for text in [*TEXTS, "word " * 600]]
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    steps = [
        {"name": "mood", "kind": "classify", "model": SST2},
        {"name": "meaning", "kind": "embed", "model": MINILM, "from": "input"},
        {"name": "unique", "kind": "dedup", "method": "embedding"},
    ]
    output = {"path": tmp_path / "out", "rows_per_part": 3}
    run_job(JobConfig.parse({"input": {"paths": tmp_path / "texts.jsonl"}, "output": output, "steps": steps}))
    mood, meaning, unique = (pq.read_table(tmp_path / "out" / step["name"]).to_pydict() for step in steps)

    with torch.no_grad():
        features = AutoTokenizer.from_pretrained(SST2)(TEXTS, padding=True, return_tensors="pt")
        logits = AutoModelForSequenceClassification.from_pretrained(SST2)(**features).logits.numpy()
    embeddings = SentenceTransformer(MINILM).encode(TEXTS)
    np.testing.assert_allclose(mood["logits"][:-1], logits, rtol=0, atol=1e-4)
    np.testing.assert_allclose(meaning["embedding"][:-1], embeddings, rtol=0, atol=1e-4)
    assert (mood["label"][1], mood["label"][5]) == ("NEGATIVE", "POSITIVE")
    assert mood["error_code"][-1] == meaning["error_code"][-1] == "prompt_too_long"
    assert unique["duplicate_of"] == [None, None, "texts.jsonl:1", None, None, None]
