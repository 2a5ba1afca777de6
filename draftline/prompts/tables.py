"""A table in memory as rows, by the same rules as a job's files."""

import sys
from typing import Any

from draftline.configs import DecodingConfig, InputConfig
from draftline.errors import RefusedError, invalid_row
from draftline.prompts.arrow_records import as_records, record_values
from draftline.prompts.columns import (
    ID_COLUMNS,
    PROMPT_COLUMNS,
    cell,
    find_column,
    id_text,
    image_columns,
    missing_column,
)
from draftline.prompts.layouts import RecordRules
from draftline.prompts.rows import Row


def read_table(table: Any, decoding: DecodingConfig) -> list[Row] | None:
    """The rows of a pandas or Polars frame, a Hugging Face dataset or an Arrow table. None for anything else.

    A row without an id of its own is named by its position.
    """
    records = _records_of(table)
    if not records:
        return None if records is None else []
    columns = tuple(dict.fromkeys(name for record in records for name in record))
    prompt_column, id_column = find_column(columns, PROMPT_COLUMNS), find_column(columns, ID_COLUMNS)
    if prompt_column is None:
        names = " or ".join(map(repr, PROMPT_COLUMNS))
        raise missing_column(f"no column is named {names}", list(columns), "rename one, or pass that column alone")
    rules, rows, images = RecordRules(InputConfig(), decoding), [], image_columns(InputConfig(), columns)
    for position, record in enumerate(records):
        own_id = id_text(cell(record, id_column))
        row = rules.fields(record, prompt_column, from_arrow=True, id=own_id or str(position), image_columns=images)
        if id_column and own_id is None:
            row.error = invalid_row(f"its {id_column} is empty, or is neither text nor a number", "id")
        rows.append(row)
    # Where another column has made some texts into conversations, the others get the chat template too.
    texts = [row for row, record in zip(rows, records, strict=True) if isinstance(cell(record, prompt_column), str)]
    if any(isinstance(row.prompt, list) for row in texts):
        for row in texts:
            if isinstance(row.prompt, str) and row.prompt:
                row.prompt = [{"role": "user", "content": row.prompt}]
    return rows


def _records_of(table: Any) -> list[dict[str, Any]] | None:
    def is_a(library: str, *classes: str) -> bool:
        """The caller has imported the library if this is one of its objects."""
        return library in sys.modules and isinstance(table, tuple(getattr(sys.modules[library], c) for c in classes))

    if is_a("datasets", "DatasetDict", "IterableDatasetDict"):
        raise RefusedError(f"the dataset has splits ({', '.join(map(str, table))}); pass one of them")
    if is_a("datasets", "Dataset", "IterableDataset"):
        return list(table.with_format(None))
    if is_a("pandas", "DataFrame"):
        if table.columns.has_duplicates:
            raise RefusedError("the frame has two columns of the same name; rename one")
        if table.index.name is not None and table.index.name not in table.columns:
            table = table.reset_index()
        return _plain(table.astype(object).where(table.notna(), None).rename(columns=str).to_dict("records"))
    if is_a("polars", "DataFrame"):
        return list(table.to_dicts())
    if is_a("pyarrow", "Table", "RecordBatch"):
        return [record or {} for record in record_values(as_records(sys.modules["pyarrow"].table(table)))]
    return None


def _plain(value: Any) -> Any:
    """Converts NumPy's arrays and numbers to Python's, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
