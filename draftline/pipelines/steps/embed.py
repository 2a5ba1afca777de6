"""`kind: embed`: give each row an embedding of its text."""

from collections.abc import Sequence

import pyarrow as pa

from draftline.pipelines.curation.encoders import Embedder
from draftline.pipelines.curation.prompt_text import text_for_encoder
from draftline.pipelines.functions import Functions
from draftline.pipelines.steps.encoding import FLOATS, TRUNCATED, EncoderStep
from draftline.pipelines.steps.part import Part
from draftline.pipelines.steps.values import Text


class Embed(EncoderStep[Embedder]):
    encoder_class = Embedder

    def bind_own(self, scope: pa.Schema, functions: Functions) -> Sequence[pa.Field]:
        self._text = Text(self, self.config.text, scope, functions, text_for_encoder)
        return [TRUNCATED, pa.field("embedding", FLOATS)]

    def transform(self, part: Part) -> pa.Table:
        rows, texts = self._text.of(self, self.parent.read(part), part)
        rows, embeddings = self.encode(part, rows, lambda row: self.encoder.embed(texts[row].as_py()))
        return rows.append_column("embedding", pa.array(embeddings, FLOATS))
