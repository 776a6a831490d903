"""The matrix of cells, and figures in words: for the terminal, for Markdown and for the page."""

import re

from tunefork.bench.measures import MEASURES, Unit
from tunefork.bench.receipts import Estimate, Receipt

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
    rows = [["Cell", "Engine", *COLUMNS.values(), "Verdict"]]
    for count, (receipt, reasons) in enumerate(zip(receipts, stale), 1):
        sizes, _, rest = str(receipt.cell).partition(", pause")
        labels = f"{count}. {sizes}", rest and f"pause{rest}"
        for name, label, verdict in zip(receipt.names, labels, (receipt.verdict + ", stale" * bool(reasons), "")):
            measures = receipt.measures.get(name, {})
            rows.append([label, name, *(figure(measures.get(key), MEASURES[key].unit) for key in COLUMNS), verdict])
        ratios = [receipt.ratios.get(key) for key in COLUMNS]
        spans = [f" ({interval(x)})" if interval(x) and at < 2 else "" for at, x in enumerate(ratios)]
        rows.append(["", "ratio", *(figure(ratio) + span for ratio, span in zip(ratios, spans)), ""])
    rows = [[_plain(text, markdown) for text in row] for row in rows]
    table = _markdown(rows) if markdown else _aligned(rows)
    return "\n".join([*table, "", *("- " * markdown + _plain(line, markdown) for line in footnotes(receipts, stale))])


def _plain(text: str, markdown: bool) -> str:
    """An engine's words may neither steer a terminal nor become markup."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable) if markdown else printable


def _markdown(rows: list[list[str]]) -> list[str]:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return [head, f"|---|---|{'---:|' * len(COLUMNS)}---|", *body]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths)).rstrip() for row in rows]
