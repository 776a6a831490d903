"""One page that needs no other file, and has no script."""

import functools
from pathlib import Path

import jinja2

from tunefork import home
from tunefork.bench import matrix, plots
from tunefork.bench.measures import MEASURES, peak_memory
from tunefork.bench.receipts import Receipt


def write_report(path: Path, receipts: list[Receipt], stale: list[list[str]]) -> None:
    page = _template().render(receipts=receipts, stale=stale, run=receipts[0])
    with home.replacing(path) as partial:
        partial.write_text(page.replace("\0", "\N{REPLACEMENT CHARACTER}"), encoding="utf-8", errors="replace")


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("page"))
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    pages.globals |= {"matrix": matrix, "plots": plots, "MEASURES": MEASURES, "peak_memory": peak_memory}
    return pages.get_template("report.html")
