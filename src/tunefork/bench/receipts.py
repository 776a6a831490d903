"""What is kept of a run: a receipt for each cell, complete in itself. Throughout, None means unknown."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from tunefork import home
from tunefork.bench.contract import Cell, Stop
from tunefork.bench.documents import Json
from tunefork.bench.replies import Reply
from tunefork.errors import RequestError

VERSION = 1

Status = Literal["pass", "fail", "inconclusive", "unknown"]


@dataclass
class Turn:
    session: int
    conversation: int
    index: int
    start: float  # in the trial
    seconds: float  # with all its tries
    served: bool
    first_output: float | None
    queue: float | None  # all that is neither prefill nor decode
    prefill: float | None
    decode: float | None
    tool: float
    prompt_tokens: int | None
    cached_tokens: int | None
    reply_tokens: int | None


@dataclass
class Outcome:
    case: str
    must_pass: bool
    faults: list[str]
    reply: Reply


@dataclass
class Incident:
    kind: Stop
    detail: str


@dataclass
class Conduct:
    """How requests ended, counting each try."""

    requests: int = 0
    refused_with_503: int = 0
    without_retry_after: int = 0
    failed_otherwise: list[str] = field(default_factory=list)
    empty_successes: int = 0


@dataclass
class Footprint:
    memory: list[tuple[float, int]] = field(default_factory=list)  # seconds and bytes
    settled_memory: int | None = None
    joules: float | None = None
    celsius: float | None = None
    megahertz: float | None = None
    outside_connections: list[str] | None = None


@dataclass
class Facts:
    """What an engine tells of itself."""

    version: str | None = None
    device: str | None = None
    kv: str | None = None
    cache_tokens: int | None = None
    template_sha256: str | None = None
    tuning: list[Json] | None = None
    state: Json = field(default_factory=dict)  # in its own words


@dataclass
class Trial:
    """One engine's part of one repeat."""

    engine: str
    salt: int = 0
    command: str | None = None
    start_seconds: float | None = None
    seconds: float = 0.0
    turns: list[Turn] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    call_faults: list[str | None] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    conduct: Conduct = field(default_factory=Conduct)
    footprint: Footprint = field(default_factory=Footprint)
    facts: Facts = field(default_factory=Facts)
    log: str | None = None


@dataclass
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None


@dataclass
class Gate:
    name: str
    status: Status
    detail: str


@dataclass
class Input:
    digest: str | None
    path: str | None = None
    stamp: str | None = None  # while the file has it, it need not be read again


@dataclass
class Receipt:
    cell: Cell
    candidate: str
    baseline: str
    tunefork: str
    contract_path: str
    contract: Json
    inputs: dict[str, Input]
    model: Json
    hardware: Json
    written: str = ""
    first_loads: dict[str, Trial] = field(default_factory=dict)  # with the overload, if the contract asks for one
    trials: list[Trial] = field(default_factory=list)  # pairs, each in the order in which it ran
    measures: dict[str, dict[str, Estimate | None]] = field(default_factory=dict)
    ratios: dict[str, Estimate | None] = field(default_factory=dict)  # the candidate's over the baseline's
    gates: dict[str, list[Gate]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stopped: str | None = None
    verdict: Literal["approved", "not approved", "stopped", "unfinished"] = "unfinished"

    @property
    def names(self) -> tuple[str, str]:
        return self.candidate, self.baseline

    def trials_of(self, engine: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.engine == engine]

    def all_of(self, engine: str) -> list[Trial]:
        return [trial for trial in (*self.first_loads.values(), *self.trials) if trial.engine == engine]

    def facts_of(self, engine: str) -> Facts:
        return next((trial.facts for trial in (*self.trials_of(engine), *self.all_of(engine))), Facts())


def write_receipt(run: Path, number: int, receipt: Receipt) -> None:
    home.write_json(run / "receipts" / f"cell-{number + 1:03d}.json", VERSION, asdict(receipt))


def read_receipts(run: Path) -> list[Receipt]:
    receipts, adapter = [], TypeAdapter(Receipt)
    for path in sorted(run.glob("receipts/cell-*.json")):
        try:
            receipts.append(adapter.validate_python(home.read_json(path, VERSION)))
        except ValidationError:
            raise RequestError(f"{path} is damaged, or is not a receipt of version {VERSION}") from None
    if not receipts:
        raise RequestError(f"{run} holds no receipts. `tunefork bench run` writes them.")
    return receipts


def runs_in(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(path.parent.parent for path in folder.glob("*/receipts/cell-001.json"))
