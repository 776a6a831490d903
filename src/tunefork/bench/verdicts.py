"""From a cell's trials to its figures, its gates and its verdict."""

from collections.abc import Iterator

from tunefork.bench import intervals
from tunefork.bench.contract import Contract, Promise
from tunefork.bench.measures import MEASURES, peak_memory
from tunefork.bench.receipts import Estimate, Gate, Receipt, Status, Trial
from tunefork.progress import format_bytes

_SAME_WORK = 0.05  # the share by which two engines' token counts may differ


def judge(receipt: Receipt, contract: Contract) -> None:
    """The baseline goes through the same gates, though only the candidate's decide."""
    _measure(receipt, contract.replay.confidence)
    receipt.gates = {name: list(_gates(receipt, contract, name)) for name in receipt.names if receipt.all_of(name)}
    receipt.notes = list(_notes(receipt, contract))
    allowed = ("pass", "inconclusive") if contract.replay.inconclusive_latency == "accept" else ("pass",)
    if len(receipt.trials) == 2 * contract.replay.repeats:
        passed = all(gate.status in allowed for gate in receipt.gates[receipt.candidate])
        receipt.verdict = "approved" if passed else "not approved"
    if receipt.stopped:
        receipt.verdict = "stopped"


def _measure(receipt: Receipt, confidence: float) -> None:
    """A trial with a failed turn did less work, and gives no figures."""
    for key, measure in MEASURES.items():
        sides = [[measure.of(x) if _is_whole(x) else None for x in receipt.trials_of(name)] for name in receipt.names]
        for name, values in zip(receipt.names, sides):
            known = [value for value in values if value is not None]
            receipt.measures.setdefault(name, {})[key] = intervals.mean(known, confidence) if known else None
        pairs = [(ours, theirs) for ours, theirs in zip(*sides) if ours and theirs]
        receipt.ratios[key] = intervals.ratio(pairs, confidence) if pairs else None


def _is_whole(trial: Trial) -> bool:
    return bool(trial.turns) and all(turn.served for turn in trial.turns)


def _gates(receipt: Receipt, contract: Contract, name: str) -> Iterator[Gate]:
    gates, trials = contract.gates, receipt.trials_of(name)
    incidents = [incident for trial in receipt.all_of(name) for incident in trial.incidents]
    detail = "; ".join(dict.fromkeys(x.kind for x in incidents)) + f" ({incidents[0].detail})" if incidents else "none"
    yield Gate("no_incidents", _status(not incidents), detail)
    if gates.semantic_pass_rate is not None:
        yield Gate("semantic_pass_rate", *_semantic(trials, gates.semantic_pass_rate))
    if gates.tool_call_schema_pass_rate is not None:
        faults = [fault for trial in trials for fault in trial.call_faults]
        yield Gate("tool_call_schema_pass_rate", *_rate(faults, gates.tool_call_schema_pass_rate, "calls"))
    if gates.p95_turn_latency_regression is not None and name == receipt.candidate:
        yield Gate("p95_turn_latency_regression", *_latency(receipt, gates.p95_turn_latency_regression))
    if (limit := gates.peak_memory) is not None:
        budget = contract.hardware.memory_budget or receipt.hardware["memory_bytes"]
        yield Gate("peak_memory", *_memory(trials, limit if isinstance(limit, int) else budget))
    if gates.retry_contract:
        yield Gate("retry_contract", *_retries(receipt.all_of(name), gates.retry_contract))
    if gates.prefix_cache_hit_rate:
        yield Gate("prefix_cache_hit_rate", *_hits(*(receipt.measures[name][key] for key in ("hit_rate", "capacity"))))


def _status(passed: object) -> Status:
    return "pass" if passed else "fail"


def _rate(faults: list[str | None], least: float, things: str) -> tuple[Status, str]:
    if not faults:
        return "unknown", f"there were no {things}"
    passed, first = faults.count(None), next(filter(None, faults), None)
    return _status(passed / len(faults) >= least), f"{passed} of {len(faults)} {things}" + f" ({first})" * bool(first)


def _semantic(trials: list[Trial], least: float) -> tuple[Status, str]:
    outcomes = sorted((outcome for trial in trials for outcome in trial.outcomes), key=lambda x: not x.must_pass)
    status, detail = _rate([f"{x.case}: {x.faults[0]}" if x.faults else None for x in outcomes], least, "replies")
    return "fail" if any(outcome.must_pass and outcome.faults for outcome in outcomes) else status, detail


def _latency(receipt: Receipt, most: float) -> tuple[Status, str]:
    """It passes or fails only if the whole interval lies on one side of the limit."""
    if not (ratio := receipt.ratios["p95_turn"]) or not all(map(_is_whole, receipt.trials)):
        return "unknown", "not every turn was served"
    if not receipt.cell.recorded and _differs(receipt.ratios["reply_tokens"]):
        return "unknown", "the engines wrote replies of different lengths"
    if ratio.low is None or ratio.high is None:
        return "inconclusive", f"{ratio.value - 1:+.0%}, from one pair, which gives no interval"
    status: Status = "pass" if ratio.high <= 1 + most else "fail" if ratio.low > 1 + most else "inconclusive"
    return status, f"{ratio.value - 1:+.0%} ({ratio.low - 1:+,.0%} to {ratio.high - 1:+,.0%}), against {100 * most:+g}%"


def _memory(trials: list[Trial], limit: int) -> tuple[Status, str]:
    peaks = list(map(peak_memory, trials))
    if not peaks or None in peaks:
        return "unknown", "the engine's processes could not be watched"
    peak = max(filter(None, peaks))
    return _status(peak <= limit), f"{format_bytes(peak)} of {format_bytes(limit)}"


def _retries(trials: list[Trial], promises: list[Promise]) -> tuple[Status, str]:
    conducts = [trial.conduct for trial in trials]
    others = [failure for conduct in conducts for failure in conduct.failed_otherwise]
    bare, empty = sum(x.without_retry_after for x in conducts), sum(x.empty_successes for x in conducts)
    breaches = {
        "503": others and f"{len(others)} failed without a 503 ({others[0]})",
        "retry_after": bare and f"{bare} had a 503 without Retry-After",
        "no_empty_success": empty and f"{empty} were empty successes",
    }
    broken, refused = [str(breaches[x]) for x in promises if breaches[x]], sum(x.refused_with_503 for x in conducts)
    kept = f"{refused} had a 503" if refused else "none had a 503, so Retry-After was not seen"
    return _status(not broken), f"of {sum(x.requests for x in conducts)} requests, {', '.join(broken) or kept}"


def _hits(rate: Estimate | None, capacity: Estimate | None) -> tuple[Status, str]:
    if rate is None:
        return "unknown", "the engine reports no cached tokens"
    if capacity is None:
        return "unknown", f"{rate.value:.0%}, of a capacity that neither the engine nor `cache_tokens` gives"
    return "pass", f"{rate.value:.0%}, with room for {capacity.value:,.0f} tokens"


def _differs(ratio: Estimate | None) -> bool:
    return ratio is not None and abs(ratio.value - 1) > _SAME_WORK


def _notes(receipt: Receipt, contract: Contract) -> Iterator[str]:
    """What makes the comparison less than even."""
    facts = {name: receipt.facts_of(name) for name in receipt.names}
    if len(kinds := {each.kv for each in facts.values()}) > 1 or None in kinds:
        told = ", and ".join(f"{each.kv or 'unknown'} for {name}" for name, each in facts.items())
        yield f"KV precision {'may differ' if None in kinds else 'differs'}: {told}."
    ours, theirs = (contract.engines[name] for name in receipt.names)
    if not ours.command and (ours.url, ours.model) == (theirs.url, theirs.model):
        yield "Both names lead to one engine, whose cache serves the second trial of each pair."
    for name, each in facts.items():
        if contract.engines[name].device and not each.device:
            yield f"{name} does not tell its device, so that was not checked."
        if receipt.model["template_sha256"] and each.template_sha256 not in (None, receipt.model["template_sha256"]):
            yield f"{name} reports another template than the contract's."
        if peers := {peer for trial in receipt.all_of(name) for peer in trial.footprint.outside_connections or ()}:
            yield f"{name} connected to {', '.join(sorted(peers))}."
        capacity, held = (receipt.measures[name][key] for key in ("capacity", "working_set"))
        if receipt.cell.shape == "beyond_working_set" and capacity and held and held.value <= capacity.value:
            yield f"The cache of {name} holds all the conversations. `working_set_tokens` makes more of them."
    for key in ("prompt_tokens", "reply_tokens"):
        if (ratio := receipt.ratios[key]) and _differs(ratio):
            yield f"{receipt.candidate} counted {ratio.value:.2f} times the {key.replace('_', ' ')} of the baseline."
