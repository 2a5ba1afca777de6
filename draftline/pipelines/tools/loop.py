"""The tool loop: run a reply's calls, give the model the results, and go on until it answers."""

import asyncio
from dataclasses import replace

from draftline.actors.model import Ask
from draftline.decoding.types import Candidate, FinishReason, Request, Result
from draftline.pipelines.tools.toolbox import Toolbox
from draftline.pipelines.tools.trajectory import joined
from draftline.pipelines.tools.turns import Transcript, Turns
from draftline.prompts.rows import Row

_BROKEN_CALL = "Error: a tool call is malformed, so it was not run; write it again in the required format"


class ToolLoop:
    def __init__(self, toolbox: Toolbox, turns: Turns, max_turns: int) -> None:
        self._toolbox, self._turns, self._max_turns = toolbox, turns, max_turns

    async def run(self, row: Row, request: Request, first: Result, ask: Ask) -> Result:
        """Takes each of a row's first replies to its end, side by side. An error in any of them is the row's."""
        replies = self._turns.encoder.finish(request, first).candidates
        ends = await asyncio.gather(*(self._trajectory(row, request, reply, ask) for reply in replies))
        if failure := next((end for end in ends if end.error_code), None):
            return failure
        return _with_draft_counts([end.candidates[0] for end in ends], [first, *ends])

    async def _trajectory(self, row: Row, request: Request, reply: Candidate, ask: Ask) -> Result:
        transcript, replies, later_results = Transcript(row, request, reply.index), [reply], []
        reason: FinishReason | None = None  # why it ends with a call that is still open, if it does
        while reply.finish_reason == "stop" and (reply.tool_calls or self._turns.has_broken_call(reply)):
            if len(replies) == self._max_turns:
                reason = "max_turns"
                break
            longer, asked = self._turns.extended(transcript, reply, await self._run_calls(reply))
            result = asked if isinstance(asked, Result) else await ask(asked)
            if result.error_code == "prompt_too_long":
                reason = "length"
                break
            if result.error_code or isinstance(asked, Result):
                message = f"in turn {len(replies) + 1}, {result.error_message}"
                return replace(result, id=row.id, error_message=message)
            transcript, [reply] = longer, self._turns.encoder.finish(asked, result).candidates
            replies.append(reply)
            later_results.append(result)
        messages = self._turns.ended(transcript, reply)
        return _with_draft_counts([joined(replies, messages, reason, row.decoding.length_penalty)], later_results)

    async def _run_calls(self, reply: Candidate) -> list[str]:
        """The calls run in the order in which they were written, since one may depend on what another has done."""
        results = [await asyncio.to_thread(self._toolbox.run, call) for call in reply.tool_calls or ()]
        return [*results, _BROKEN_CALL] if self._turns.has_broken_call(reply) else results


def _with_draft_counts(candidates: list[Candidate], results: list[Result]) -> Result:
    return Result(
        candidates[0].id,
        candidates,
        drafted_tokens=sum(result.drafted_tokens for result in results),
        accepted_tokens=sum(result.accepted_tokens for result in results),
        verified_steps=sum(result.verified_steps for result in results),
    )
