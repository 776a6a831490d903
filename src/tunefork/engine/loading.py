"""From a model's name to an executor: find, check, pack, tune, compile."""

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from tunefork import devices, models, ops
from tunefork.cache.pool import Pool
from tunefork.chat.prompter import Prompter
from tunefork.chat.template import ChatTemplate
from tunefork.chat.tokenizer import Tokenizer
from tunefork.devices.cpu.code import generator_digest, source_digest
from tunefork.devices.cpu.executor import GENERATING_SHAPES, Executor
from tunefork.devices.cpu.packing import load_packed, resident_bytes
from tunefork.devices.cpu.team import Team
from tunefork.engine.budget import Budget
from tunefork.engine.options import Options
from tunefork.engine.scheduler import MOST_RUNNING
from tunefork.hardware import cpu
from tunefork.library import installed
from tunefork.library.resolve import resolve_model
from tunefork.models import build_model
from tunefork.ops import passes
from tunefork.ops.costs import Costs
from tunefork.ops.nodes import Sample
from tunefork.ops.plan import Plan
from tunefork.progress import format_bytes, say
from tunefork.quant.kv import CODECS
from tunefork.sampling.settings import published_defaults
from tunefork.tuning.profile import Profile
from tunefork.tuning.tuner import tuned_profile
from tunefork.weights.gguf_file import read_gguf

if TYPE_CHECKING:
    from tunefork.sampling.grammars import Grammars


@dataclass(frozen=True)
class LoadedModel:
    name: str
    summary: str  # one line: model, back end, device and KV type
    context: int
    vocabulary: int
    tokenizer: Tokenizer
    template: ChatTemplate
    profile: Profile
    executor: Executor
    team: Team  # to be closed by whoever loaded the model
    costs: Costs
    budget: Budget
    pool: Pool
    state_key: str  # of all that affects cached bytes
    sampling_defaults: dict[str, float]

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.template, self.tokenizer)

    @cached_property
    def grammars(self) -> "Grammars":
        from tunefork.sampling.grammars import Grammars

        return Grammars(self.prompter, self.tokenizer, self.vocabulary)

    @property
    def window(self) -> int:
        return min(self.context, self.most_tokens)

    @property
    def most_tokens(self) -> int:
        return self.pool.most_tokens

    def shortage(self, tokens: int) -> str:
        return (
            f"Its cache would take {format_bytes(self.pool.bytes_for(tokens + 1))}, and the memory budget of "
            f"{format_bytes(self.budget.total)} leaves {format_bytes(self.budget.cache)} for that; --memory raises it."
        )


def load_model(name: str | os.PathLike[str], options: Options, *, tune_again: bool = False) -> LoadedModel:
    resolved = resolve_model(name)
    checkpoint = read_gguf(resolved.path)
    model, codec = build_model(checkpoint), CODECS[options.kv]
    tokenizer = Tokenizer.from_checkpoint(checkpoint)
    template = ChatTemplate.from_checkpoint(
        checkpoint, tokenizer, None if options.chat_template is None else Path(options.chat_template)
    )
    context = options.context or model.context
    if context > model.context:
        say(f"{resolved.name} was trained on {model.context} tokens; beyond them its replies may be poor.")
    plan = passes.prepare(Plan({"logits": model.logits, "token": Sample(model.logits)}))
    Budget.of(options.memory_bytes, resident_bytes(plan), 0)  # refuse before packing and tuning
    team = Team(options.threads or cpu.default_threads())
    try:
        weights = load_packed(checkpoint, plan, team)
        profile = tuned_profile(checkpoint, plan, codec, team, again=tune_again)
        executor = Executor(plan, weights, codec, team, {key: choice.knobs for key, choice in profile.choices.items()})
        for shape in GENERATING_SHAPES:
            executor.program(shape)
        budget = Budget.of(options.memory_bytes, resident_bytes(plan), executor.scratch_bytes(MOST_RUNNING))
        pool = Pool(executor.pages, executor.states, budget.cache)
    except BaseException:
        team.close()
        raise
    summary = (
        f"{resolved.name} on cpu ({cpu.name()}, {team.target.instructions}, {team.threads} "
        f"thread{'s' * (team.threads > 1)}), KV {codec}, context {context}"
    )
    if pool.most_tokens < context:
        say(f"A memory budget of {format_bytes(budget.total)} holds sessions of at most {pool.most_tokens} tokens.")
    causes = checkpoint.identity, codec, team.target, generator_digest(), source_digest(devices, models, ops)
    state_key = hashlib.sha256(repr(causes).encode()).hexdigest()[:24]
    parts = tokenizer, template, profile, executor, team, Costs.of(plan), budget, pool, state_key
    installed.note(installed.Installed(resolved.name, str(resolved.path.absolute()), model.context))
    return LoadedModel(
        resolved.name, summary, context, model.logits.width, *parts, published_defaults(checkpoint.metadata)
    )
