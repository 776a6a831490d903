"""The engine's thread. It alone touches the scheduler, the cache and the executor; other threads post work to it."""

import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import compress
from typing import TypeVar, cast

from tunefork.engine.keeper import Keeper
from tunefork.engine.loading import LoadedModel
from tunefork.engine.options import Options
from tunefork.engine.rounds import Rounds
from tunefork.engine.scheduler import Job, Scheduler
from tunefork.engine.tasks import Task
from tunefork.errors import DeviceError, RequestError, ResourceError, TuneforkError
from tunefork.ops.batch import Segment
from tunefork.platform.threads import prefer_fast_cores
from tunefork.progress import format_bytes

T = TypeVar("T")

MOST_WAITING = 256
_CAUTION = 2  # until a step has been timed, a prompt's row is taken to cost so many times its products
_SHORTEST_REST = 0.03  # seconds; rests are saved up, since each one leaves the cores cold


class Runner:
    def __init__(self, model: LoadedModel, options: Options) -> None:
        self.model, self.power = model, float(options.power)
        self._inbox = queue.SimpleQueue[Callable[[], object]]()
        self.keeper = Keeper(model, options, self._inbox.put)
        rows, seconds = max(model.runtime.step_seconds.items())
        row_seconds, streams = _CAUTION * seconds / rows, bool(model.runtime.experts)
        self.scheduler = Scheduler(
            self.keeper.cache, model.executor.most_rows, row_seconds, model.costs.doubling_depth, streams
        )
        self.rounds = None if options.draft == "off" else Rounds(model, self.keeper.cache)
        if rounds := self.rounds:
            self.scheduler.when_removed = lambda job: rounds.forget(cast(Task, job))
        self._rest_until, self._resting, self._posting = 0.0, False, threading.Lock()
        self._ending: Exception | None = None  # what requests get from now on
        self._thread = threading.Thread(target=self._run, name="tunefork-engine", daemon=True)
        self._thread.start()

    def submit(self, task: Task) -> None:
        """Start a task, or resume one that was withdrawn."""
        self._post(lambda: self._add(task))

    def withdraw(self, task: Task) -> None:
        """Its work stops within a step, and what it computed stays cached."""
        self._inbox.put(lambda: self.scheduler.remove(task, time.perf_counter()))

    def ask(self, question: Callable[[], T]) -> T:
        """Call a function between steps."""
        answer = Future[T]()

        def reply() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)

        self._post(reply)
        return answer.result()

    def close(self, reason: Exception | None = None) -> None:
        """Fail what is unfinished, save the sessions, and stop the threads."""
        self._ending = self._ending or reason or RequestError("this engine is closed")
        self._inbox.put(lambda: None)
        if threading.current_thread().name not in ("tunefork-engine", "tunefork-disk"):  # a finalizer runs anywhere
            self.wait()

    def wait(self) -> None:
        self._thread.join()

    def _post(self, work: Callable[[], None]) -> None:
        with self._posting:
            if self._ending:
                raise self._ending
            self._inbox.put(work)

    def _add(self, task: Task) -> None:
        if task.over or task.chain or task in self.scheduler.waiting:
            return
        if self._ending or (len(self.scheduler.waiting) >= MOST_WAITING and not task.admitted):
            self._fail(task, self._ending or ResourceError(f"{MOST_WAITING} requests are waiting already"))
        else:
            self.scheduler.add(task, time.perf_counter())
            self.keeper.look_at_memory()

    def _run(self) -> None:
        prefer_fast_cores()
        try:
            while not self._ending:
                self._receive(self._turn())
            for task in self._tasks():
                self._fail(task, self._ending)
            self.keeper.save_all(self._receive)
        except DeviceError as error:  # all that the device held is lost
            self._ending = DeviceError(f"the engine has stopped: {error}")
            for task in self._tasks():
                task.listener(self._ending)
        except Exception as error:  # the bookkeeping can no longer be trusted
            self._ending = TuneforkError(f"the engine has stopped after an internal error: {error!r}")
            for task in self._tasks():
                task.listener(self._ending)
            raise
        finally:
            self.keeper.close()
            self.model.runtime.close()
            with self._posting:
                self._receive(0.0)

    def _receive(self, seconds: float) -> None:
        """Do what was posted, waiting so long for the first of it."""
        if seconds > 0:
            with suppress(queue.Empty):
                self._inbox.get(timeout=seconds)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _turn(self) -> float:
        """Take a step if there is one to take. Returns how long to wait before the next try."""
        now = time.perf_counter()
        self.keeper.tidy(now, busy=bool(self.scheduler.running))
        self._resting = self.power < 100 and self._rest_until - now > (0 if self._resting else _SHORTEST_REST)
        if self._resting:
            self.model.team.rest()
            return min(self._rest_until, self.keeper.next_look) - now
        turn = self.scheduler.plan(now)
        for job in turn.admitted:
            cast(Task, job).admit()
        for job in turn.refused:
            self._fail(cast(Task, job), self._no_room(job))
        if not turn.batch:
            return self.keeper.next_look - now
        self.keeper.stay_within_budget()
        self._step(cast("list[tuple[Task, int]]", turn.batch))
        if self.power < 100:
            self._rest_until = (
                max(self._rest_until, now - _SHORTEST_REST) + (time.perf_counter() - now) * 100 / self.power
            )
        else:
            self._rest_until = -math.inf
        return 0.0

    def _step(self, batch: list[tuple[Task, int]]) -> None:
        executor, rounds, began = self.model.executor, self.rounds, time.perf_counter()
        try:
            if rounds:
                rounds.draft(batch)
            start, segments = time.perf_counter(), [task.step(count) for task, count in batch]
            executor.run(segments)
            drawn, now = executor.output("token")[:, 0].tolist(), time.perf_counter()
            if rounds:
                rounds.time(segments, now - start, now - began)
            kept = self._accept(batch, segments, drawn)
            if rounds:
                rounds.settle(batch, segments, kept)
        except DeviceError:
            raise
        except ResourceError as error:  # it may pass, so a retry should find what earlier steps computed
            for task, _ in batch:
                if task.chain:
                    task.chain.break_off()
                self._fail(task, error)
            return
        except Exception as error:  # it belongs to these requests, and must not end the thread
            for task, _ in batch:
                self._fail(task, error, sound=False)
            return
        self.scheduler.advance(list(compress(batch, kept)), (now - began) * 100 / self.power)
        for task, _ in batch:
            if task.over:
                self.scheduler.remove(task, now)

    def _accept(self, batch: list[tuple[Task, int]], segments: list[Segment], drawn: list[int]) -> list[int]:
        """How many rows of each segment stand: none, if its request has failed."""
        kept, first = [], 0
        for (task, count), segment in zip(batch, segments):
            try:
                task.accept(first, drawn[first : first + segment.wanted])
                if self.rounds:
                    self.rounds.count(task)
                task.tell()
                kept.append(count + task.agreed)
            except DeviceError:
                raise
            except Exception as error:  # it belongs to this request
                self._fail(task, error, sound=False)
                kept.append(0)
            first += segment.wanted
        return kept

    def _fail(self, task: Task, error: Exception, *, sound: bool = True) -> None:
        answered, task.over = task.over, True
        self.scheduler.remove(task, time.perf_counter(), sound=sound)
        if not answered:
            task.listener(error)

    def _tasks(self) -> list[Task]:
        return cast(list[Task], self.scheduler.running + self.scheduler.waiting)

    def _no_room(self, job: Job) -> ResourceError:
        pool = self.model.pool
        others = f"{len(self.scheduler.running)} running requests" if self.scheduler.running else "other programs"
        return ResourceError(
            f"not enough memory for the KV cache: {len(job.text)} tokens need "
            f"{format_bytes(pool.bytes_for(len(job.text)))}, and {others} leave too little. Try again shortly."
        )
