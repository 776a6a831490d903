"""A run: both engines' first loads, and then pairs of trials in random order, with a receipt after each pair."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock, Timeout

from tunefork.bench import inputs
from tunefork.bench.inputs import Setup
from tunefork.bench.pace import Pace, format_duration
from tunefork.bench.receipts import Incident, Receipt, Trial, read_receipts, runs_in, write_receipt
from tunefork.bench.redaction import redacted
from tunefork.bench.trials import Stage, new_salt
from tunefork.bench.verdicts import judge
from tunefork.errors import RequestError, ResourceError
from tunefork.progress import say
from tunefork.version import __version__


def run(contract: Path, output: Path, *, again: bool = False) -> Path:
    """Returns the run's folder. Unless `again`, an unfinished run with the very same inputs goes on."""
    setup = Setup.read(contract)
    model = inputs.find_model(setup)
    blank = _blank_receipts(setup, model)
    with _alone_in(output):
        folder, receipts = (not again and _unfinished(output, blank)) or (_new_folder(output), blank)
        for name in ("receipts", "logs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        cells, repeats = len(receipts), setup.contract.replay.repeats
        size = f"{cells} cell{'s' * (cells > 1)}, {repeats} pair{'s' * (repeats > 1)} of trials in each"
        say(f"{'Starting' if receipts is blank else 'Resuming'} {folder}: {size}.")
        stage = Stage(setup, model, folder)
        _Run(stage, receipts).finish()
        stage.remove_state()
    return folder


def _blank_receipts(setup: Setup, model: Path | None) -> list[Receipt]:
    files, contract = inputs.file_inputs(setup, model), setup.contract
    described, machine = inputs.describe_model(setup, model, files["the model"].digest), inputs.describe_machine()
    origin = (*contract.names, __version__, str(setup.path), redacted(contract.model_dump()))
    return [Receipt(cell, *origin, files | setup.written_inputs(cell), described, machine) for cell in contract.cells]


@contextmanager
def _alone_in(output: Path) -> Iterator[None]:
    try:
        output.mkdir(parents=True, exist_ok=True)
        lock = FileLock(output / ".lock").acquire(blocking=False)
    except Timeout:
        raise ResourceError(f"another run is at work in {output}, and each would spoil the other's timings") from None
    except OSError as error:
        raise ResourceError(f"cannot write in {output}: {error.strerror}") from None
    with lock:
        yield


def _unfinished(output: Path, blank: list[Receipt]) -> tuple[Path, list[Receipt]] | None:
    """The latest run with these inputs, if it was interrupted."""
    for folder in reversed(runs_in(output)):
        with suppress(RequestError):
            stored = read_receipts(folder)
            same = [old.cell for old in stored] == [new.cell for new in blank]
            if same and not any(inputs.changed(old.inputs, new.inputs) for old, new in zip(stored, blank)):
                verdicts = {receipt.verdict for receipt in stored}
                return (folder, stored) if "unfinished" in verdicts and "stopped" not in verdicts else None
    return None


def _new_folder(output: Path) -> Path:
    while (folder := output / f"{datetime.now(UTC):%Y%m%d-%H%M%S}").exists():
        time.sleep(0.1)
    return folder


class _Run:
    def __init__(self, stage: Stage, receipts: list[Receipt]) -> None:
        self._stage, self._receipts, self._contract = stage, receipts, stage.setup.contract

    def finish(self) -> None:
        if self._load_first():
            self._replay()

    def _load_first(self) -> bool:
        loads = self._receipts[0].first_loads
        for name in (name for name in self._contract.names if name not in loads):
            say(f"First load of {name}, which may tune itself")
            loads[name] = self._stage.first_load(name)
            for number, receipt in enumerate(self._receipts):
                receipt.first_loads, receipt.stopped = loads, self._stop_reason([loads[name]])
                self._save(number)
            if self._receipts[0].stopped:
                return False
        return True

    def _replay(self) -> None:
        """Every cell has its first pair before any has a second, so that no cell's pairs share a slow spell."""
        repeats, receipts = self._contract.replay.repeats, self._receipts
        cells = range(len(receipts))
        pairs = [(repeat, n) for repeat in range(repeats) for n in cells if len(receipts[n].trials) <= 2 * repeat]
        pace = Pace(self._stage.setup, receipts[0].first_loads, [(receipts[n].cell, not repeat) for repeat, n in pairs])
        say(f"Expect about {format_duration(pace.left)}. After an interruption, the same command goes on from there.")
        for done, (repeat, number) in enumerate(pairs, repeats * len(receipts) - len(pairs) + 1):
            receipt, salt, start = receipts[number], new_salt(), time.monotonic()
            title = f"cell-{number + 1:03d}-pair-{repeat + 1}"
            pair = [self._stage.trial(x, receipt.cell, salt, title, with_cases=not repeat) for x in _order(receipt)]
            receipt.trials += pair
            self._find_drift(receipt.trials_of(receipt.candidate)[-1])
            receipt.stopped = self._stop_reason(pair)
            self._save(number)
            pace.advance(time.monotonic() - start)
            times = ", ".join(f"{trial.engine} {trial.seconds:.1f} s" for trial in pair)
            left = f"; about {format_duration(pace.left)} left" if pace.left and not receipt.stopped else ""
            say(f"[{done}/{repeats * len(receipts)}] {receipt.cell}: {times}{left}")
            if receipt.stopped:
                return

    def _find_drift(self, trial: Trial) -> None:
        """A case that no engine ever passed may be too hard for the model. One that was passed has drifted."""
        trials = [each for receipt in self._receipts for each in receipt.trials]
        passers = {outcome.case: each.engine for each in trials for outcome in each.outcomes if not outcome.faults}
        for outcome in trial.outcomes:
            if outcome.must_pass and outcome.faults and outcome.case in passers:
                detail = f"{outcome.case}, which {passers[outcome.case]} has passed: {outcome.faults[0]}"
                trial.incidents.append(Incident("output_drift_on_must_pass_case", detail))

    def _stop_reason(self, trials: list[Trial]) -> str | None:
        """The baseline is not on trial, but on the wrong device it makes any candidate look good."""
        for trial in trials:
            for incident in trial.incidents:
                counts = trial.engine == self._contract.engine_candidate or incident.kind == "wrong_device_selection"
                if counts and incident.kind in self._contract.stop_on:
                    return f"{incident.kind}: {incident.detail}"
        return None

    def _save(self, number: int) -> None:
        judge(receipt := self._receipts[number], self._contract)
        receipt.written = datetime.now(UTC).isoformat(timespec="seconds")
        write_receipt(self._stage.folder, number, receipt)


def _order(receipt: Receipt) -> tuple[str, ...]:
    """Drawn for every second pair and reversed for the next, so that each engine goes first equally often."""
    if len(receipt.trials) % 4:
        return receipt.trials[-1].engine, receipt.trials[-2].engine
    return tuple(random.sample(receipt.names, 2))
