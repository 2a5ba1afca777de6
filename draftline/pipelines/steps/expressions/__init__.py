"""Users' SQL expressions, run by DuckDB on one part at a time with no access to files or the network."""

from draftline.pipelines.steps.expressions.aggregates import Aggregates
from draftline.pipelines.steps.expressions.checks import check_syntax
from draftline.pipelines.steps.expressions.database import ExpressionError, ExpressionTimeout
from draftline.pipelines.steps.expressions.evaluation import Expressions
from draftline.pipelines.steps.expressions.syntax import conditions

__all__ = [
    "Aggregates",
    "ExpressionError",
    "ExpressionTimeout",
    "Expressions",
    "check_syntax",
    "conditions",
]
