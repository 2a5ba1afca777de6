"""Runs tests of the Triton kernels on a real GPU if there is one, or else interpreted on the pretend GPU."""

import importlib
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, wraps
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.engines import DEVICE
from tests.pretend_gpu import GPU, pretend_gpu

REAL = DEVICE.type == "cuda"
_for_life = ExitStack()
_pretend = None


def on_gpu(test):
    """Without a GPU, the test runs in another process: Triton chooses to interpret when it is imported."""
    if REAL:
        return test

    @wraps(test)
    def elsewhere(**arguments):
        _interpreter().submit(_call, test.__module__, test.__name__, arguments).result()

    return pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")(elsewhere)


def on_host():
    """For code that needs no watching, such as transformers'."""
    return nullcontext() if REAL else torch.overrides._pop_mode_temporarily()


@contextmanager
def count_waits():
    """Gives a list that ends up with an entry for each time that the host waited for the GPU."""
    if not REAL:
        _pretend.waits = waits = []
        yield waits
        _pretend.waits = []
        return
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [one for one in caught if "called a synchronizing" in str(one.message)]


class Operation(NamedTuple):
    name: str
    arguments: list[Any]
    results: list[Tensor]
    """Those in new memory."""
    works: bool
    """Whether the GPU has anything to do, which it has not for a view or an allocation."""
    repeat: Any


class Recorder(TorchDispatchMode):
    """Notes every PyTorch operation and Triton launch. Like a CUDA graph's capture, it launches no kernel."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __enter__(self):
        from triton.runtime.jit import KernelInterface

        def launcher(kernel, grid):
            def note(*args, **kwargs):
                repeat = partial(kernel.run, *args, grid=grid, warmup=False, **kwargs)
                self.operations.append(Operation(kernel.__name__, [grid, *args, *kwargs.values()], [], True, repeat))

            return note

        self._patch = mock.patch.object(KernelInterface, "__getitem__", launcher)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        arguments = tree_leaves((args, kwargs))
        given = {_address(leaf) for leaf in arguments if isinstance(leaf, Tensor)}
        new = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and _address(leaf) not in given]
        works = function._schema.is_mutable or bool(new and "empty" not in str(function))

        def repeat():
            again = function(*args, **kwargs or {})
            for kept, fresh in zip(new, tree_leaves(again), strict=False):
                kept.copy_(fresh)

        self.operations.append(Operation(str(function), arguments, new, works, repeat))
        return result

    @property
    def work(self):
        return [operation.name for operation in self.operations if operation.works]

    def describe(self):
        """Every operation with its arguments. Memory allocated on the way is numbered, and the rest has its address."""
        own = {_address(new): f"new {index}" for index, one in enumerate(self.operations) for new in one.results}

        def described(leaf):
            if not isinstance(leaf, Tensor):
                return leaf
            return own.get(_address(leaf), _address(leaf)), leaf.storage_offset(), leaf.shape, leaf.stride(), leaf.dtype

        return [(operation.name, list(map(described, operation.arguments))) for operation in self.operations]


class PretendStream(NamedTuple):
    device: torch.device


class PretendGraph:
    """Like a CUDA graph, it repeats the captured operations on the same memory, with none of the Python around them."""

    @contextmanager
    def capture(self, *, stream, **options):
        assert stream.device == GPU
        with count_waits() as waits, Recorder() as recorder:
            yield
        assert not waits, "the host cannot wait for the GPU during a capture"
        self.operations = [operation for operation in recorder.operations if operation.works]

    def replay(self):
        with torch._C.DisableTorchFunction():
            for operation in self.operations:
                operation.repeat()


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


@cache
def _interpreter():
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_interpreter)
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        process.submit(int).result()  # the first call starts it
    return process


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(failure.msg) from failure


def _start_interpreter():
    global _pretend
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True)  # new memory then holds NaN, so reading it shows
    np.seterr(all="ignore")
    _mend_interpreter()
    _pretend = _for_life.enter_context(pretend_gpu())
    graphs = {
        "CUDAGraph": PretendGraph,
        "graph": PretendGraph.capture,
        "graph_pool_handle": object,
        "Stream": PretendStream,
    }
    _for_life.enter_context(mock.patch.multiple(torch.cuda, **graphs))
    _for_life.enter_context(mock.patch("draftline.engine.native.loading._time_step", return_value=1.0))  # slow here


def _mend_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

    # It holds bfloat16 as integers, which it would multiply as they are, and it truncates where a GPU rounds.
    def floats(handle):
        return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype == tl.bfloat16 else handle.data

    def cast(self, source, target, original=InterpreterBuilder.cast_impl):
        if target.scalar == tl.bfloat16:
            bits = source.data.astype(np.float32).view(np.uint32)
            return TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
        if source.dtype == tl.bfloat16:
            source = TensorHandle(floats(source), tl.float32)
        return original(self, source, target)

    # BLAS orders a row's sum by its place in the tile. In float64 that does not show, as it does not on tensor cores.
    def dot(self, a, b, total, *options):
        exact = floats(a).astype(np.float64) @ floats(b).astype(np.float64) + total.data
        return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    def run(self, *args, original=InterpretedFunction.run, **kwargs):
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            tensors = [leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, Tensor)]
            assert all(map(_pretend.holds, tensors)), f"{self.__name__} was given the host's memory"
            return original(self, *args, **kwargs)

    # The rest only saves time: it would patch the language again for every call, and check each sum for overflow.
    def patch_once(function, original=interpreter._patch_lang, done=set()):  # noqa: B006
        if function.__module__ not in done:
            done.add(function.__module__)
            original(function)
        return interpreter._LangPatchScope()

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpretedFunction.run = cast, dot, run
    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
