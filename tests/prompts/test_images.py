"""The ways in which a prompt may hold images, and the tokens that they become."""

import base64
import json
import shutil

import pytest

from draftline.configs import DecodingConfig, InputConfig, ModelConfig
from draftline.errors import RefusedError, RowError
from draftline.models.checkpoint import Checkpoint
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.conversation import text_of
from draftline.prompts.encoder import PromptEncoder
from draftline.prompts.layouts import RecordRules
from tests.tiny import VOCAB
from tests.tiny_vision import ask, data_url, file_of, picture, reference_inputs

DECODING = DecodingConfig(max_tokens=4)
PICTURE = picture(1)


def encoder(folder, truncate=False, **model):
    return PromptEncoder(Checkpoint.open(ModelConfig(name=folder, **model)), truncate=truncate)


def user(*parts, **others):
    return [{"role": "user", "content": list(parts), **others}]


def prompt_of(record, **settings):
    columns = [name for name in record if name.startswith("image")]
    rules = RecordRules(InputConfig(**settings), DECODING)
    return rules.fields(record, next(iter(record)), from_arrow=False, image_columns=columns)


@pytest.mark.parametrize(
    "messages",
    [
        ask(PICTURE, "Hi"),
        ask(file_of(PICTURE), "Hi"),
        ask({"bytes": file_of(PICTURE), "path": "elsewhere.png"}, "Hi"),
        user({"type": "image_url", "image_url": {"url": data_url(PICTURE), "detail": "low"}}, "Hi"),
        user({"type": "input_image", "image_url": data_url(PICTURE)}, {"type": "input_text", "text": "Hi"}),
        user({"type": "image", "url": data_url(PICTURE), "text": None}, "Hi"),
        user({"type": "image", "base64": base64.encodebytes(file_of(PICTURE)).decode()}, "Hi"),
        [{"role": "user", "content": "Hi", "images": [base64.b64encode(file_of(PICTURE)).decode()]}],
    ],
)
def test_every_form_of_an_image_gives_transformers_tokens(vision_checkpoint, messages):
    request = encoder(vision_checkpoint()).request("0", messages, DECODING)
    assert (
        request.prompt_token_ids == reference_inputs(vision_checkpoint(), ask(PICTURE, "Hi"))["input_ids"][0].tolist()
    )
    (placed,) = request.images
    assert placed.image.pixels().tobytes() == PICTURE.tobytes()
    assert json.loads(request.prompt_messages)[0]["content"][0]["image"] == f"_images/{placed.image.name}"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Hi", "image": "a"}, [["a", "Hi"]]),
        ({"prompt": "", "image": "a"}, [["a"]]),
        ({"prompt": "<image>\nHi", "image": " a "}, [["a", "\nHi"]]),
        ({"prompt": "Is <image> like <image>?", "images": '["a", "b"]'}, [["Is ", "a", " like ", "b", "?"]]),
        ({"prompt": "Compare <image>.", "images": ["a", "b"]}, [["Compare ", "a", "b", "."]]),
        ({"prompt": "Hi", "system": "Be kind", "images": ["a", "b"]}, ["Be kind", ["a", "b", "Hi"]]),
        ({"messages": user("Hi", {"type": "image", "text": None}), "images": ["a"]}, [["Hi", "a"]]),
        (
            {
                "conversations": [
                    {"from": "human", "value": "<image>One"},
                    {"from": "gpt", "value": "<image>"},
                    {"from": "human", "value": "Two<image>"},
                ],
                "images": ["a", "b"],
            },
            [["a", "One"], "<image>", ["Two", "b"]],
        ),
    ],
)
def test_a_columns_images_go_where_the_text_says_or_else_first(record, expected):
    def outline(content):
        if isinstance(content, str):
            return content
        return [part if isinstance(part, str) else part.get("image") or part["text"] for part in content]

    assert [outline(message["content"]) for message in prompt_of(record).prompt] == expected


@pytest.mark.parametrize("nothing", [None, "", [], "[]", {"bytes": None, "path": None}])
def test_a_row_without_an_image_stays_text(nothing):
    assert prompt_of({"prompt": "Hi", "image": nothing}).prompt == "Hi"


@pytest.mark.parametrize(
    ("record", "settings", "cause"),
    [
        ({"prompt": "<image> Hi", "image": None}, {}, "1 place(s) for an image, but the row has 0"),
        ({"prompt": "<image><image>", "images": ["a", "b", "c"]}, {}, "2 place(s) for an image, but the row has 3"),
        ({"prompt": "Hi", "image": "a", "images": ["b"]}, {}, "name one in input.image_column"),
        ({"prompt": "Hi", "image": "a"}, {"chat": False}, "needs the chat template"),
    ],
)
def test_images_that_have_no_clear_place_fail_the_row(record, settings, cause):
    assert cause in prompt_of(record, **settings).error.message


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (user({"type": "image", "path": "a.png"}), "must be given as a data URL"),
        (user({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}), "must be given as a data URL"),
        (user({"type": "image"}, "Hi"), "holds no image"),
        (user({"type": "image", "image": 7}), "type int"),
        ([*user("Hi"), {**ask(PICTURE)[0], "role": "assistant"}, *user("And?")], "is the assistant's"),
    ],
)
def test_the_encoder_opens_no_file_and_passes_over_no_image(vision_checkpoint, messages, cause):
    with pytest.raises(RowError, match=cause):
        encoder(vision_checkpoint()).request("0", messages, DECODING)


def test_a_model_that_cannot_see_refuses_an_image(tiny):
    with pytest.raises(RowError, match="takes only text"):
        encoder(tiny()).request("0", ask(PICTURE, "Hi"), DECODING)
    with pytest.raises(RefusedError, match="takes no images"):
        encoder(tiny(), image_options={"do_resize": False})


def test_text_that_spells_the_image_token_stays_text(vision_checkpoint):
    messages, own = ask(PICTURE, "What is <image> in SVG?"), encoder(vision_checkpoint())
    request = own.request("0", messages, DECODING)
    assert VOCAB not in request.prompt_token_ids[request.images[0].end :]
    with pytest.raises(RowError, match=r"1 image\(s\), but the chat template marks 2"):
        own.request("0", messages, DECODING, options=ChatOptions(special_tokens="parse"))


def test_truncation_drops_old_turns_and_text_but_never_part_of_an_image(vision_checkpoint):
    old = [*ask(picture(2), "An old question"), {"role": "assistant", "content": "An old answer"}]
    messages = [*old, *ask(PICTURE, "x" * 100 + " the end")]
    request = encoder(vision_checkpoint(), truncate=True, max_length=90).request("0", messages, DECODING)
    (kept,), (placed,) = json.loads(request.prompt_messages), request.images
    assert text_of(kept).startswith("<image>x") and text_of(kept).endswith(" the end")
    assert placed.image.pixels().tobytes() == PICTURE.tobytes()
    assert request.prompt_token_ids.count(VOCAB) == 4 * 7
    with pytest.raises(RowError, match=r"prompt_too_long.*model\.image_options"):
        encoder(vision_checkpoint(), truncate=True, max_length=40).request("0", messages, DECODING)


@pytest.mark.parametrize(
    ("family", "options"), [("idefics3", {"do_image_splitting": False}), ("qwen3_5", {"max_pixels": 256})]
)
def test_image_options_reach_the_processor(vision_checkpoint, family, options):
    def placeholders(**model):
        return encoder(vision_checkpoint(family), **model).encode(ask(PICTURE)).count(VOCAB)

    assert placeholders(image_options=options) <= 4 < placeholders()


@pytest.mark.parametrize(
    "options", [{"do_splitting": False}, {"size": {"longest_edge": "big"}}, {"return_tensors": "np"}]
)
def test_image_options_that_cannot_work_are_refused_at_once(vision_checkpoint, options):
    with pytest.raises(RefusedError, match=r"model\.image_options"):
        encoder(vision_checkpoint(), image_options=options)


def test_a_template_that_reads_only_parts_is_given_parts(vision_checkpoint, tmp_path):
    shutil.copytree(vision_checkpoint(), tmp_path, dirs_exist_ok=True)
    template = tmp_path / "chat_template.jinja"
    template.write_text(template.read_text().replace("m.content is string", "false"))
    for messages in (
        [{"role": "system", "content": "Be kind"}, *ask(PICTURE, "Hi")],
        [{"role": "user", "content": "Hi"}],
    ):
        assert encoder(str(tmp_path)).encode(messages) == encoder(vision_checkpoint()).encode(messages)
