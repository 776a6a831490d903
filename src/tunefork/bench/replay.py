"""Sends a workload, the cases or an overload to one engine, and notes in a trial what came of each request."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tunefork.bench import assertions, workload
from tunefork.bench.cases import Case, Expect
from tunefork.bench.client import CHAT, TIMED_OUT, Attempt, Client
from tunefork.bench.documents import Json
from tunefork.bench.receipts import Incident, Outcome, Trial, Turn
from tunefork.bench.replies import Reply
from tunefork.bench.workload import Step

_MARGIN = 16  # tokens between a prompt and the limit, on either side of it
_KEPT_CHARACTERS = 2000


@dataclass(frozen=True)
class Replayer:
    client: Client
    trial: Trial
    context: int

    @property
    def lost(self) -> bool:
        return any(incident.kind == "unrecoverable_session" for incident in self.trial.incidents)

    async def warm_up(self, steps: Iterable[Step]) -> None:
        for step in steps:
            await self._ask("warming up", step.body, step.path)

    async def run_sessions(self, sessions: list[Iterator[Step]]) -> None:
        zero = time.perf_counter()
        await asyncio.gather(*(self._run_session(number, steps, zero) for number, steps in enumerate(sessions)))
        self.trial.seconds = time.perf_counter() - zero

    async def run_cases(self, cases: list[Case], sessions: int) -> None:
        """So many at a time. One that must pass is sent twice, and so meets the cache both cold and warm."""
        waiting = iter(cases)

        async def work() -> None:
            for case in waiting:
                for _ in range(1 + case.must_pass):
                    if not self.lost:
                        await self._run_case(case)

        await asyncio.gather(*(work() for _ in range(sessions)))

    async def overload(self, requests: int, seconds: float) -> None:
        """All at once. An engine may queue them or refuse them; those that still wait are then given up."""
        bodies = [workload.prompt((self.trial.salt, number), 64, 8) for number in range(requests)]
        for attempt in await asyncio.gather(*(self.client.attempt(x, seconds=seconds) for x in bodies)):
            self._count("under overload", attempt, excused=attempt.reply.error == TIMED_OUT)
        await self._ask("after the overload", workload.prompt(self.trial.salt, 8, 8))

    async def _run_session(self, session: int, steps: Iterator[Step], zero: float) -> None:
        for step in steps:
            start, title = time.perf_counter(), f"session {session + 1}, turn {step.index + 1}"
            attempt = await self._ask(title, step.body, step.path)
            end = time.perf_counter()
            if attempt.served:
                self._judge(title, False, step.expect, attempt.reply, step.body)
                await asyncio.sleep(step.pause)
            tool = time.perf_counter() - end if step.pause else 0.0
            self.trial.turns.append(_turn(session, step, start - zero, end - start, tool, attempt))
            if not (attempt.served or attempt.silent):
                return

    async def _run_case(self, case: Case) -> None:
        body, least = case.request(), 0
        if case.context:
            empty = await self._ask(case.name, body, may_reject=True)
            if (frame := empty.reply.prompt_tokens) is None:
                return self._note(case, [f"it cannot be sized without a count of prompt tokens ({empty})"], empty)
            room = self.context - frame
            least = room + _MARGIN if case.context == "overflows" else room - case.max_tokens - _MARGIN
            body = case.request(least)
        if case.cancel_first:
            await self.client.attempt(body, seconds=self.client.timeout, hang_up=True)
        attempt = await self._ask(case.name, body, may_reject=True)
        if attempt.served and (counted := attempt.reply.prompt_tokens or least) < least:
            fault = f"a prompt of over {least:,} tokens was cut to {counted:,}, and answered"
            self.trial.incidents.append(Incident("silent_failure", f"{case.name}: {fault}"))
            return self._note(case, [fault], attempt)
        if case.context == "overflows":
            clean = attempt.rejected and attempt.reply.error
            fault = f"a prompt beyond context_limit should get a 4xx with a message, and got {attempt}"
            return self._note(case, [] if clean else [fault], attempt)
        if not attempt.served:
            return self._note(case, [str(attempt)], attempt)
        return self._judge(case.name, case.must_pass, case.expect, attempt.reply, body)

    async def _ask(self, title: str, body: Json, path: str = CHAT, *, may_reject: bool = False) -> Attempt:
        *_, last = attempts = await self.client.ask(body, path)
        for attempt in attempts:
            self._count(title, attempt, excused=attempt.rejected and may_reject)
        if not (last.served or last.silent or (last.rejected and may_reject)):
            self.trial.incidents.append(Incident("unrecoverable_session", f"{title}, try {len(attempts)}: {last}"))
        return last

    def _count(self, title: str, attempt: Attempt, *, excused: bool) -> None:
        conduct = self.trial.conduct
        conduct.requests += 1
        if attempt.silent:
            conduct.empty_successes += 1
            self.trial.incidents.append(Incident("silent_failure", f"{title}: {attempt}"))
        elif attempt.status == 503:
            conduct.refused_with_503 += 1
            conduct.without_retry_after += attempt.retry_after is None
        elif not (attempt.served or excused):
            conduct.failed_otherwise.append(str(attempt))

    def _judge(self, name: str, must_pass: bool, expect: Expect | None, reply: Reply, body: Json) -> None:
        self.trial.call_faults += assertions.call_faults(reply, body)
        if expect:
            self.trial.outcomes.append(Outcome(name, must_pass, assertions.faults(expect, reply), _brief(reply)))

    def _note(self, case: Case, faults: list[str], attempt: Attempt) -> None:
        self.trial.outcomes.append(Outcome(case.name, case.must_pass, faults, _brief(attempt.reply)))


def _brief(reply: Reply) -> Reply:
    return replace(reply, text=reply.text[:_KEPT_CHARACTERS])


def _turn(session: int, step: Step, start: float, seconds: float, tool: float, last: Attempt) -> Turn:
    """Only an engine can tell where its queue ends and its prefill begins. Decoding shows in the stream too."""
    reply, queue, decode = last.reply, None, last.reply.decode_seconds
    first_output = None if last.first_output is None else seconds - last.seconds + last.first_output
    if reply.prefill_seconds is not None and decode is not None:
        queue = max(0.0, seconds - reply.prefill_seconds - decode)
    elif first_output is not None and not reply.calls:  # a call may be held back until it is whole
        decode = seconds - first_output
    clocks = first_output, queue, reply.prefill_seconds, decode, tool
    tokens = reply.prompt_tokens, reply.cached_tokens, reply.reply_tokens
    return Turn(session, step.conversation, step.index, start, seconds, last.served, *clocks, *tokens)
