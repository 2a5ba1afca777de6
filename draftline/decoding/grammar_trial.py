"""Tries each new grammar in another process first.

llguidance is native code: a grammar that overflows its stack ends the process, and a slow one cannot be interrupted.
This file is also that process's script, so it imports nothing of Draftline's, and starts in milliseconds.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

CPU_SECONDS = 5
_MEMORY_BYTES = 1 << 30
_MAX_STACK_BYTES = 4 << 20
_DEFAULT_THREAD_STACK_BYTES = 2 << 20  # glibc's, where `ulimit -s` is unlimited
_PROBLEM_OF_SIGNAL = {
    signal.SIGSEGV: "it is nested too deeply, counting its references",
    signal.SIGBUS: "it is nested too deeply, counting its references",
    signal.SIGABRT: f"it needs more than {_MEMORY_BYTES >> 30} GiB to compile",
    signal.SIGPROF: f"it needs more than {CPU_SECONDS} s to compile",
}

# Each caller takes a process of its own, so that nobody waits behind a slow grammar.
_idle: "list[subprocess.Popen[bytes]]" = []


def find_problem(grammar: str, *, run: bool = True) -> str:
    """Why `grammar` cannot be used, or "". `run` also takes its first step, over a vocabulary of single bytes."""
    process = _take_process()
    assert process.stdin and process.stdout
    answer = b""
    try:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([grammar, run]).encode() + b"\n")
            process.stdin.flush()
        answer = process.stdout.readline()
        if answer:
            return str(json.loads(answer))
        for number, problem in _PROBLEM_OF_SIGNAL.items():
            if process.wait() == -number:
                return problem
        raise OSError(f"the process that checks grammars ended with status {process.returncode}")
    finally:
        if answer:
            _idle.append(process)
        else:
            _stop(process)


def _take_process() -> "subprocess.Popen[bytes]":
    with contextlib.suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _stop(process)
        return process
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent; this one ends when its input does
    )


def _stop(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError):
        process.communicate()


def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


def _answer_lines() -> None:
    tokenizer = LLTokenizer("byte")
    for line in sys.stdin.buffer:
        grammar, run = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # CPU time, so that a busy machine refuses nothing more
        if run:
            matcher = LLMatcher(tokenizer, grammar, log_level=0)
            matcher.compute_bitmask()
            problem = matcher.get_error()
        else:
            problem = LLMatcher.validate_grammar(grammar)
        print(json.dumps(problem.partition("<state>")[0]), flush=True)


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    # With half the stack that the caller's threads have, whatever passes here is safe there.
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    stack = _DEFAULT_THREAD_STACK_BYTES if stack == resource.RLIM_INFINITY else stack
    threading.stack_size(min(stack // 2, _MAX_STACK_BYTES))
    thread = threading.Thread(target=_answer_lines)
    thread.start()
    thread.join()


atexit.register(_stop_idle)
os.register_at_fork(after_in_child=_idle.clear)

if __name__ == "__main__":
    _main()
