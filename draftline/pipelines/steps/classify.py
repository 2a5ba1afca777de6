"""`kind: classify`: score each row with a sequence classifier or a reward model."""

import json
from collections.abc import Callable, Sequence

import pyarrow as pa

from draftline.errors import invalid_row
from draftline.pipelines.curation.encoders import Classifier, Values
from draftline.pipelines.curation.prompt_text import refuse_images, text_for_encoder
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.encoding import FLOATS, TRUNCATED, EncoderStep
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.values import Text, reads_prompts, source_prompts
from draftline.prompts.chat.messages import clean_messages
from draftline.prompts.chat.options import ChatOptions
from draftline.prompts.conversation import whole_conversation

_OF_A_CONVERSATION = ("id", "index", "prompt_messages", "prompt_options", "content", "reasoning", "tool_calls", "turns")
_NO_CONVERSATION = "the row has no conversation; set the step's text"


class Classify(EncoderStep[Classifier]):
    encoder_class = Classifier

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        self._text = Text(self, self.config.text, scope, functions, text_for_encoder)
        return [TRUNCATED, pa.field("label", pa.string()), pa.field("logits", FLOATS)]

    def transform(self, part: Part) -> pa.Table:
        rows = self.parent.read(part)
        if self.config.text is not None or not self.encoder.has_chat_template:
            rows, texts = self._text.of(self, rows, part)
            rows, logits = self.encode(part, rows, lambda row: self.encoder.classify(texts[row].as_py()))
        else:
            score = self._source_scorer(rows, part) if reads_prompts(self, None) else self._reply_scorer(rows)
            rows, logits = self.encode(part, rows, score)
        labels = [None if each is None else self.encoder.label(each) for each in logits]
        rows = rows.append_column("label", pa.array(labels, pa.string()))
        return rows.append_column("logits", pa.array(logits, FLOATS))

    def _source_scorer(self, rows: pa.Table, part: Part) -> Callable[[int], Values]:
        """For conversations as the input has them, with any final reply."""
        config = self.settings.input
        prompts, options = source_prompts(config, rows, part), ChatOptions.of(config)

        def score(number: int) -> Values:
            if (row := prompts[number]).error:
                raise row.error
            given = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
            if not (isinstance(given, list) and given and isinstance(given[0], dict)):
                raise invalid_row(_NO_CONVERSATION)
            refuse_images(given)
            messages = clean_messages(given, system=config.system, final_assistant="reply")
            return self.encoder.classify_conversation(messages, options.under(row.chat))

        return score

    def _reply_scorer(self, rows: pa.Table) -> Callable[[int], Values]:
        """For each candidate's prompt, followed by its reply."""
        candidates = rows.select(_OF_A_CONVERSATION).to_pylist()

        def score(number: int) -> Values:
            if (candidate := candidates[number])["prompt_messages"] is None:
                raise invalid_row(_NO_CONVERSATION)
            tools = json.loads(candidate["prompt_options"] or "{}").get("tools")
            options = ChatOptions(tools, date=self.settings.input.date)
            refuse_images(messages := whole_conversation(candidate))
            return self.encoder.classify_conversation(messages, options)

        return score
