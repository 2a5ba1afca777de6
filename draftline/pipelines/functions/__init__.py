"""Python functions that expressions and tools call: the user's own and the built-in ones.

Child processes import this package, so it must stay free of torch, Ray and Arrow.
"""

from draftline.pipelines.functions.children import FunctionError
from draftline.pipelines.functions.registry import DEFAULT_TIMEOUT_S, Functions
from draftline.pipelines.functions.signatures import Signature

__all__ = ["DEFAULT_TIMEOUT_S", "FunctionError", "Functions", "Signature"]
