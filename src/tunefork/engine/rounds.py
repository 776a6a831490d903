"""The verify round. A reply's drafts follow its last token as rows of the step, and stand while the draws agree."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import cast

from tunefork.cache.cache import Cache
from tunefork.drafting.controller import Candidate, Controller, Draft
from tunefork.drafting.drafter import MOST_DRAFTED, Ask, Computed
from tunefork.drafting.estimates import StepCosts
from tunefork.engine.loading import LoadedModel
from tunefork.engine.tasks import Generation, Task
from tunefork.ops.batch import Segment

_MOST_TENTATIVE_ROWS = 64  # of a step whose recurrent ops keep their inputs
_CATCHING_UP = 1.5  # a round that takes so many times its step has spent the rest on a drafter


class Rounds:
    def __init__(self, model: LoadedModel, cache: Cache) -> None:
        self._model, self._cache = model, cache
        self.controller = Controller(StepCosts(model.runtime.step_seconds), model.drafter)
        self.drafted, self.accepted, self.saved_seconds = Counter[str](), Counter[str](), 0.0
        # Of the round: its rows without drafts, those who decode, and its seconds if it speculates.
        self._rows, self._replies, self._drafts = 0, list[Generation](), dict[Hashable, Draft]()
        self._taken: float | None = None
        self.recurrent = bool(model.runtime.plan.recurrent)
        self._most_rows = (
            min(model.executor.most_rows, _MOST_TENTATIVE_ROWS) if self.recurrent else model.executor.most_rows
        )

    def draft(self, batch: Sequence[tuple[Task, int]]) -> None:
        """Give drafts to those of a step's replies that stand to gain."""
        self._rows, self._replies, self._drafts = 0, [], {}
        for task, count in batch:
            self._rows += count
            if isinstance(task, Generation) and task.is_decoding:
                self._replies.append(task)
        if self._replies and self._rows < self._most_rows and not self.controller.rests(len(self._replies)):
            candidates = [Candidate(task, task.text.ids, task.room - 1, task.forced()) for task in self._replies]
            self._drafts = self.controller.choose(candidates, self._rows, self._most_rows, self._prepare)
            for key, draft in self._drafts.items():
                cast(Generation, key).set_draft(draft.tokens)

    def time(self, segments: Sequence[Segment], step: float, round_: float) -> None:
        """The step is done. The round's seconds include the drafting."""
        if len(self._replies) == len(segments):
            self.controller.costs.note(sum(len(x.tokens) for x in segments) if self._drafts else self._rows, step)
        self._taken = round_ if self._drafts or round_ > _CATCHING_UP * step else None

    def count(self, task: Task) -> None:
        """It has taken its tokens."""
        if self._taken is None or task not in self._replies:
            return
        saved = (1 + task.agreed) * self.controller.costs.seconds(self._rows) - self._taken
        task.tally.saved_seconds += saved
        self.saved_seconds += saved / len(self._replies)  # they wait at the same time
        if draft := self._drafts.get(task):
            self.controller.note(draft, task.agreed, refused=task.agreed < len(draft.tokens) and not task.ending)
            task.tally.drafted += len(task.draft)
            task.tally.accepted += task.agreed
            self.drafted[draft.source] += len(task.draft)
            self.accepted[draft.source] += task.agreed
            task.draft = []

    def settle(self, batch: Sequence[tuple[Task, int]], segments: Sequence[Segment], kept: Sequence[int]) -> None:
        """Take back the rows that were refused, and let the drafter learn from the rest."""
        if self._drafts:
            refused = {
                n: rows for n, rows in enumerate(kept) if segments[n].tentative and 0 < rows < len(segments[n].tokens)
            }
            if refused:
                self._model.executor.roll_back(refused)
        if self._model.drafter and any(kept):
            computed, row, wanted = [], 0, 0
            for (task, _), segment, rows in zip(batch, segments, kept):
                if rows:
                    following = task.text.ids[min(segment.start + rows, len(task.text) - 1)]
                    computed.append(Computed(task, segment, row, wanted, rows, following))
                row, wanted = row + len(segment.tokens), wanted + segment.wanted
            self._model.drafter.observe(computed)

    def forget(self, task: Task) -> None:
        self.controller.forget(task, task.reply if isinstance(task, Generation) and task.over else None)

    def _prepare(self, key: Hashable, count: int) -> Ask | None:
        task = cast(Generation, key)
        chain = task.chain
        assert chain
        reach = MOST_DRAFTED + 1 if self._model.runtime.head else count
        if not self._cache.extend_for_draft(chain, reach, spare_slot=self.recurrent):
            return None
        return Ask(task, task.text.ids, chain.places, chain.slots[0], count)
