"""`tunefork bench` and its commands. Each imports what it needs when it runs."""

import typer

from tunefork.cli.quality import quality

bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
bench.command()(quality)
