"""A job's input as its workers would get it, read without Ray."""

from draftline.pipelines.input.chunks import FileReader
from draftline.pipelines.input.files import find_files
from draftline.pipelines.input.rows import RowReader
from draftline.pipelines.input.scan import scan_here
from draftline.pipelines.input.survey import survey_input
from draftline.pipelines.store.locations import Location


class Read:
    def __init__(self, bench, limit=None, **settings):
        self.config = config = bench.config(**settings)
        files, self.skipped = find_files(config.input, Location.parse(bench.output))
        self.survey = survey_input(config, files, limit, None, scan_here)
        self.rows, self.inputs = [], []
        for file, planned in zip(files, self.survey.files, strict=False):
            start = 0
            for chunk in FileReader(file, config.input).chunks(planned.rows):
                rows, inputs = RowReader(config).read(planned.source, start, chunk.table, self.survey.schema)
                self.rows += rows
                self.inputs += inputs.to_pylist()
                start += len(rows)
        self.prompts = [(row.id, row.error.message if row.error else row.prompt) for row in self.rows]


def read_bytes(bench, name, data, **settings):
    (bench.input / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Read(bench, **settings)
