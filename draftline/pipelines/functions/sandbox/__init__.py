"""Runs model-written Python in a process that the Linux kernel confines. Nothing here runs it unconfined."""

from draftline.pipelines.functions.sandbox.self_test import check_sandbox
from draftline.pipelines.functions.sandbox.supervisor import Limits, ProgramResult, remove_scratch, run_program

__all__ = ["Limits", "ProgramResult", "check_sandbox", "remove_scratch", "run_program"]
