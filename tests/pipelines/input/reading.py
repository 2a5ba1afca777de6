"""A job's input as its workers would get it, read without Ray or a model."""

import tempfile
from types import SimpleNamespace

from draftline.errors import invalid_row
from draftline.pipelines.input.columns import check_prompt_source
from draftline.pipelines.input.source import Input
from draftline.pipelines.store.locations import Location
from draftline.prompts.layouts import RecordRules
from draftline.prompts.template import Template


class Read:
    def __init__(self, bench, limit=None, **settings):
        self.config = config = bench.config(**settings)
        self.source = Input.find(config.input, Location.parse(bench.output))
        self.skipped, self.staging = self.source.skipped, Location.parse(tempfile.mkdtemp(dir=bench.folder))
        self.survey = self.source.survey(config.decoding, limit, self.staging)
        check_prompt_source(config.input, self.survey.schema.names)
        self.plan = self.survey.plan(config.decoding, config.output.rows_per_part, 1)
        self.reader = self.source.reader(self.plan, self.staging)
        self.parts = [self.reader.read(unit) for unit in self.plan.units()]
        self.records = [record for part in self.parts for record in part.records()]
        self.rows = [row for part in self.parts for row in self._rows(part)]
        self.prompts = [(row.id, row.error.message if row.error else row.prompt) for row in self.rows]

    @property
    def inputs(self):
        return [each for part in self.parts for each in part.inputs.to_pylist()]

    def _rows(self, part):
        template = self.config.input.template
        rules = RecordRules(self.config.input, self.config.decoding, template and Template(template).render)
        columns = zip(part.ids.to_pylist(), part.origins, part.errors, part.files, part.records(), strict=True)
        for row_id, origin, error, source, record in columns:
            if error:
                yield SimpleNamespace(id=row_id, origin=origin, prompt=None, error=invalid_row(error))
            else:
                row = rules.fields(record, source.prompt_column, from_arrow=source.from_arrow)
                row.id, row.origin = row_id, origin
                yield row


def read_bytes(bench, name, data, **settings):
    (bench.input / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Read(bench, **settings)
