from typing import Literal

import pytest
from transformers.utils import get_json_schema

from draftline.pipelines.functions.signatures import TypedFunction
from draftline.pipelines.tools.toolbox import tool_definition

GOOGLE = """Finds a book.

Args:
    title: The book's title.
    shelves: Where to look.
    kind: What it is.
"""
NUMPY = """Finds a book.

Parameters
----------
title : str
    The book's title.
shelves : list of int
    Where to look.
kind : str
    What it is.
"""
SPHINX = """Finds a book.

:param title: The book's title.
:param shelves: Where to look.
:param kind: What it is.
"""


def described(docstring):
    def find(title: str, shelves: list[int], kind: Literal["novel", "atlas"]) -> str: ...

    find.__doc__ = docstring
    return find


@pytest.mark.parametrize("docstring", [GOOGLE, NUMPY, SPHINX], ids=["google", "numpy", "sphinx"])
def test_the_schema_is_the_one_that_transformers_makes(docstring):
    expected = get_json_schema(described(GOOGLE))
    del expected["function"]["return"]
    assert tool_definition(TypedFunction("find", described(docstring)).signature) == expected


@pytest.mark.parametrize("docstring", ["", "Finds a book.\n\nExamples:\n    find('Moss')", "Note: slow.\n:odd"])
def test_a_docstring_that_describes_no_parameter_is_kept_whole(docstring):
    assert (
        tool_definition(TypedFunction("find", described(docstring)).signature)["function"]["description"] == docstring
    )
