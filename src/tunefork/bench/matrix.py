"""The matrix of cells, and figures in words: for the terminal, for Markdown and for the page."""

import re
from collections.abc import Iterator

from tunefork.bench.measures import MEASURES, Unit
from tunefork.bench.receipts import Estimate, Receipt

_Cell = tuple[str, str, list[list[str]]]  # its title, its verdict and its rows

COLUMNS = {
    "seconds": "Seconds",
    "p95_turn": "p95 turn, s",
    "resume": "Resume, s",
    "decode_rate": "Decode, tokens/s",
    "hit_rate": "Cache hits",
    "peak_memory": "Peak MiB",
}


def number(value: float, unit: Unit | None = None) -> str:
    if unit == "share":
        return f"{min(value, 1):.0%}"
    value /= 2**20 if unit == "bytes" else 1
    return f"{value:,.{0 if value >= 99.95 or unit == 'tokens' else 1 if value >= 9.995 else 2}f}"


def figure(estimate: Estimate | None, unit: Unit | None = None) -> str:
    """Without a unit it is a ratio."""
    return "unknown" if estimate is None else number(estimate.value, unit) + "x" * (unit is None)


def interval(estimate: Estimate | None, unit: Unit | None = None) -> str:
    if estimate is None or estimate.low is None or estimate.high is None:
        return ""
    low, high = number(estimate.low, unit), number(estimate.high, unit)
    return "" if low == high else f"{low} to {high}"


def footnotes(receipts: list[Receipt], stale: list[list[str]]) -> list[str]:
    cells: dict[str, list[str]] = {}  # those of which each thing is to be said
    for count, (receipt, reasons) in enumerate(zip(receipts, stale), 1):
        for text in (*(f"{remark}." for remark in _remarks(receipt, reasons)), *receipt.notes):
            cells.setdefault(text, []).append(str(count))
    lines = [
        f"{'Every cell' if len(each) == len(receipts) else 'Cell ' + ', '.join(each)}: {text}"
        for text, each in cells.items()
    ]
    if loads := [f"{x.engine} {x.start_seconds:.1f} s" for x in receipts[0].first_loads.values() if x.start_seconds]:
        lines.append(f"The first load, with any tuning, is in no cell: {', '.join(loads)}.")
    repeats, confidence = (receipts[0].contract["replay"][key] for key in ("repeats", "confidence"))
    lines.append(f"Pairs in each cell: {repeats}. Means are geometric, and intervals at {100 * confidence:g}%.")
    return [*lines, "A ratio is the candidate's figure over the baseline's, pair by pair."]


def _remarks(receipt: Receipt, stale: list[str]) -> list[str]:
    """Why its verdict is less than a plain approval."""
    gates = [gate for gate in receipt.gates.get(receipt.candidate, ()) if gate.status != "pass"]
    found = [f"{gate.name}: {gate.status}, {gate.detail}" for gate in gates if receipt.trials]
    if receipt.verdict == "approved":
        found = [f"{text}; the contract accepts that" for text in found]
    stopped = [f"stopped on {receipt.stopped}"] if receipt.stopped else []
    return stopped + found + [f"stale, after a change of {', '.join(stale)}"] * bool(stale)


def as_text(receipts: list[Receipt], stale: list[list[str]], *, markdown: bool = False) -> str:
    cells = []
    for count, (receipt, reasons) in enumerate(zip(receipts, stale), 1):
        title, verdict = _plain(f"{count}. {receipt.cell}", markdown), receipt.verdict + ", stale" * bool(reasons)
        cells.append((title, verdict, [[_plain(text, markdown) for text in row] for row in _rows(receipt)]))
    notes = ["- " * markdown + _plain(line, markdown) for line in footnotes(receipts, stale)]
    return "\n".join([*(_markdown(cells) if markdown else _aligned(cells)), "", *notes])


def _rows(receipt: Receipt) -> Iterator[list[str]]:
    for name in receipt.names:
        yield [name, *(figure(receipt.measures[name][key], MEASURES[key].unit) for key in COLUMNS)]
    spans = {key: f" ({span})" for key in ("seconds", "p95_turn") if (span := interval(receipt.ratios[key]))}
    yield ["ratio", *(figure(receipt.ratios[key]) + spans.get(key, "") for key in COLUMNS)]


def _plain(text: str, markdown: bool) -> str:
    """An engine's words may neither steer a terminal nor become markup."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable) if markdown else printable


def _markdown(cells: list[_Cell]) -> Iterator[str]:
    yield f"| Cell | Engine | {' | '.join(COLUMNS.values())} | Verdict |"
    yield f"|---|---|{'---:|' * len(COLUMNS)}---|"
    for title, verdict, (first, *rest) in cells:
        yield f"| {title} | {' | '.join(first)} | {verdict} |"
        yield from (f"| | {' | '.join(row)} | |" for row in rest)


def _aligned(cells: list[_Cell]) -> Iterator[str]:
    head = ["", *COLUMNS.values()]
    widths = [max(map(len, column)) for column in zip(head, *(row for *_, rows in cells for row in rows))]

    def line(row: list[str]) -> str:
        return "   " + "  ".join(text.ljust(width) for text, width in zip(row, widths)).rstrip()

    yield line(head)
    for title, verdict, rows in cells:
        yield f"{title}: {verdict}"
        yield from map(line, rows)
