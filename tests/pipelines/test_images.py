"""Jobs over images, from the input's column to the training set, on a tiny model that sees."""

import functools
import http.server
import json
import threading

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftline.actors.model import Loader
from draftline.errors import DraftlineError, RefusedError
from draftline.pipelines.export.export import export_results
from draftline.pipelines.export.publish import publish
from draftline.pipelines.export.report import write_page
from draftline.prompts.conversation import image_paths
from tests.tiny_vision import data_url, file_of, picture

CAPTION = {"name": "caption", "template": "Describe it.", "decoding": {"n": 2, "temperature": 1}, "keep": "true"}


@pytest.fixture
def job(bench, vision_checkpoint):
    bench.model, bench.loader, bench.on_ray = vision_checkpoint(), Loader(), False
    defaults = {"engine": {"backend": "native", "kv_cache_gib": 0.01}, "speculation__method": "off"}
    defaults |= {"decoding": {"max_tokens": 4, "temperature": 0, "ignore_eos": True}, "output__max_error_fraction": 1}
    bench.run = functools.partial(bench.run, **defaults)
    for seed in range(3):
        picture(seed).save(bench.input / f"{seed}.png")
    return bench


def stored(job):
    return sorted(path.read_bytes() for path in (job.output / "_images").iterdir())


def shown(job, row):
    return [(job.output / path).read_bytes() for path in image_paths(json.loads(row["prompt_messages"]))]


def outcomes(job, step=""):
    return {row["id"]: row["error_message"] or row["token_logprobs"] for row in job.rows(step)}


def test_every_layout_gives_the_same_reply_and_stores_the_image_once(job):
    data, url = file_of(picture(0)), data_url(picture(0))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    (job.input / "deeper").mkdir()
    job.write(
        "deeper/a.jsonl",
        [{"id": "path", "prompt": "Hi", "image": "../0.png"}, {"id": "url", "prompt": "<image>Hi", "image": url}],
    )
    job.write("b.jsonl", [{"id": "parts", "messages": [{"role": "user", "content": parts}]}])
    job.write(
        "c.jsonl",
        [
            {
                "custom_id": "batch",
                "url": "/v1/chat/completions",
                "body": {"messages": [{"role": "user", "content": parts}]},
            }
        ],
    )
    (job.input / "d.csv").write_text('id,prompt,image\ncsv,Hi,"[""0.png""]"\n')
    pq.write_table(
        pa.table({"id": ["struct"], "prompt": ["Hi"], "images": [[{"bytes": data, "path": "cat.png"}]]}),
        job.input / "e.parquet",
    )
    job.run(
        input__paths=[str(job.input / name) for name in ("deeper/a.jsonl", "b.jsonl", "c.jsonl", "d.csv", "e.parquet")]
    )
    found = outcomes(job)
    assert found == dict.fromkeys(["path", "url", "parts", "batch", "csv", "struct"], found["path"])
    assert isinstance(found["path"], list)
    assert stored(job) == [data]
    assert [shown(job, row) for row in job.rows()] == [[data]] * 6
    assert not any("base64" in str(row["input"]) or "PNG" in str(row["input"]) for row in job.rows())


def test_a_datasets_column_keeps_its_file_names_but_not_its_bytes(job):
    cells = [{"bytes": file_of(picture(0)), "path": "cat.png"}, {"bytes": file_of(picture(1)), "path": None}, None]
    pq.write_table(pa.table({"prompt": ["Hi"] * 3, "image": cells}), job.input / "a.parquet")
    job.run()
    first, second, text = job.rows()
    assert first["input"]["image"] == {"bytes": None, "path": "cat.png"}
    assert (job.output / second["input"]["image"]["path"]).read_bytes() == cells[1]["bytes"]
    assert first["token_logprobs"] != second["token_logprobs"]
    assert shown(job, text) == []


def test_a_bad_image_fails_its_row_alone_and_no_path_leaves_the_root(job):
    picture(9).save(job.folder / "private.png")
    (job.folder / "input").mkdir()  # its name begins as the root's does
    picture(9).save(job.folder / "input" / "near.png")
    (job.input / "link.png").symlink_to(job.folder / "private.png")
    (job.input / "cut.png").write_bytes(file_of(picture(0, 300, 300))[:-200])
    outside = [
        "../private.png",
        "../input/near.png",
        "link.png",
        str(job.folder / "private.png"),
        f"file://{job.folder}/private.png",
    ]
    causes = dict.fromkeys(outside, "set input.image_root") | {
        "cut.png": "damaged",
        "none.png": "no image file",
        "a.jsonl": "not a file of a format",
    }
    job.write("a.jsonl", [{"id": name, "prompt": "Hi", "image": name} for name in ["0.png", *causes]])
    job.run()
    found = outcomes(job)
    assert isinstance(found.pop("0.png"), list)
    assert [name for name, message in found.items() if causes[name] not in message] == []
    assert stored(job) == [file_of(picture(0))]
    job.run(retry_failed=True, input__image_root=str(job.folder))
    assert all(isinstance(outcomes(job)[name], list) for name in outside)


def test_urls_are_fetched_only_on_request_and_once_for_all_steps(job):
    asked = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=job.input)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address, steps = f"http://127.0.0.1:{server.server_port}", [CAPTION, {"name": "judge", "template": "Right?"}]
        job.write("a.jsonl", [{"id": name, "image": f"{address}/{name}?key=secret"} for name in ("1.png", "none.png")])
        with pytest.raises(DraftlineError, match=r"input\.fetch_images"):
            job.run(steps=steps)
        assert not asked
        job.run(steps=steps, retry_failed=True, input__fetch_images=True)
        server.shutdown()
    assert sorted(asked) == ["/1.png?key=secret", "/none.png?key=secret"]
    assert [shown(job, row) for row in job.rows("judge")] == [[file_of(picture(1))]] * 2
    message = outcomes(job, "caption")["none.png"]
    assert "404" in message and "secret" not in message


def test_reuse_copies_a_row_only_if_its_image_is_the_same(job):
    job.write("a.jsonl", [{"id": str(seed), "prompt": "Hi", "image": f"{seed}.png"} for seed in range(2)])
    job.run()
    old, before = job.output, outcomes(job)
    picture(5).save(job.input / "1.png")
    job.output = job.folder / "new"
    assert job.run(reuse=old).reused_candidates == 1
    assert outcomes(job)["0"] == before["0"] and outcomes(job)["1"] != before["1"]
    assert stored(job) == sorted(file_of(picture(seed)) for seed in (0, 5))
    with pytest.raises(RefusedError, match=r"model\.image_options"):
        job.run(model__image_options={"resample": 0})
    job.output = job.folder / "other pixels"
    assert job.run(reuse=old, model__image_options={"resample": 0}).reused_candidates == 0


def test_which_steps_are_shown_the_image(job, tiny):
    job.write("a.jsonl", [{"image": "0.png"}])
    later = {
        "judge": {"template": "Is it {{ caption.content | length }}?"},
        "placed": {"template": "Look: <image>"},
        "follow_up": {"template": "And?", "history": "caption"},
        "unshown": {"template": "Hm?", "image_column": None},
        "blind": {"template": "Shorten it.", "model": tiny()},
    }
    job.run(steps=[CAPTION, *({"name": name, "from": "caption", **keys} for name, keys in later.items())])
    counts = {name: [len(shown(job, row)) for row in job.rows(name)] for name in later}
    assert counts == {"judge": [1, 1], "placed": [1, 1], "follow_up": [1, 1], "unshown": [0, 0], "blind": [0, 0]}
    assert len(stored(job)) == 1

    job.output = job.folder / "refused"
    for steps in ([CAPTION | {"model": tiny()}], [CAPTION, {"name": "judge", "template": "<image>", "model": tiny()}]):
        with pytest.raises(RefusedError, match=r"takes only text.*image_column: null"):
            job.run(steps=steps)


def test_datasets_loads_the_exports_with_their_images(job, tmp_path):
    from trl.data_utils import prepare_multimodal_messages

    cells = [["0.png"], [], ["1.png", "2.png"]]
    job.write("a.jsonl", [{"id": str(at), "images": cell} for at, cell in enumerate(cells)])
    job.run(steps=[CAPTION], decoding={"choices": ["a", "b", "c", "d", "e", "f"]})
    output, cache = str(job.output), str(tmp_path / "cache")
    export_results(output, str(tmp_path / "a.parquet"), "messages", prompt="'What is it?'")
    export_results(output, str(tmp_path / "a.jsonl"), "messages")
    publish(output, str(tmp_path / "published"))
    with pytest.raises(RefusedError, match="would leave behind"):
        publish(output, str(tmp_path / "published"), format="jsonl")
    lines = datasets.load_dataset("json", data_files=str(tmp_path / "a.jsonl"), cache_dir=cache)["train"]
    expected = [[picture(int(name[0])).tobytes() for name in cell] for cell in cells for _ in range(2)]
    for dataset in (
        datasets.load_dataset("parquet", data_files=str(tmp_path / "a.parquet"), cache_dir=cache)["train"],
        datasets.load_dataset(str(tmp_path / "published"), cache_dir=cache)["train"],
        lines.cast_column("images", datasets.List(datasets.Image())),
    ):
        assert [[image.tobytes() for image in row["images"]] for row in dataset] == expected
        for row in dataset:
            question = prepare_multimodal_messages(row["messages"], row["images"])[0]["content"]
            assert [part["image"] for part in question[:-1]] == row["images"]
    write_page(output, str(tmp_path / "report.html"))
    assert 'src="data:image/jpeg;base64,' in (tmp_path / "report.html").read_text()
