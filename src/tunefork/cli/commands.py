"""The commands and their options. Each imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

import tunefork
from tunefork.errors import check_integer
from tunefork.progress import say

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A catalog id (smollm2-360m), a hub name (org/repo[:quant]), a GGUF file or a folder."
    ),
]
Device = Annotated[str, typer.Option(help="auto or cpu.")]
Threads = Annotated[int | None, typer.Option(help="By default the least of physical cores, affinity and cgroup quota.")]
Context = Annotated[
    int | None, typer.Option(help="The most tokens of prompt and reply. By default the trained window.")
]
Kv = Annotated[str, typer.Option(help="The KV cache's type: k8v4, k8v8 or f16.")]
Draft = Annotated[str, typer.Option(help="auto or off. This version has no drafter, so both decode plainly.")]
Template = Annotated[str | None, typer.Option(metavar="FILE", help="A Jinja template to use in place of the model's.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tunefork {tunefork.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A local inference engine that compiles and tunes its kernels on your chip."""


@app.command()
def run(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Piped input is added to it. With neither, a chat starts.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="By default, until the model stops.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token. By default 0.7.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep only so many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest.")] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Above 1, tokens seen before are less likely.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same reply.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the reply before this text. May be repeated.")] = None,
    device: Device = "auto",
    threads: Threads = None,
    context: Context = None,
    kv: Kv = "k8v4",
    draft: Draft = "auto",
    chat_template: Template = None,
) -> None:
    """Answer one prompt, or chat. The reply goes to stdout, and everything else to stderr."""
    from tunefork.cli.conversation import converse
    from tunefork.sampling.settings import Sampling

    asked = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    sampling = {name: x for name, x in (asked | {"repetition_penalty": repetition_penalty}).items() if x is not None}
    Sampling(**sampling)  # type: ignore[arg-type]  # a mistake should show before a download, not after
    if max_tokens is not None:
        check_integer("max_tokens", max_tokens, 1, 2**63)
    with tunefork.load(
        model, device=device, threads=threads, context=context, kv=kv, draft=draft, chat_template=chat_template
    ) as engine:
        say(str(engine))
        converse(engine, prompt, sampling | {"max_tokens": max_tokens, "stop": stop})


@app.command()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 7440,
    api_key: Annotated[str | None, typer.Option(envvar="TUNEFORK_API_KEY", help="Require this bearer token.")] = None,
    device: Device = "auto",
    threads: Threads = None,
    context: Context = None,
    kv: Kv = "k8v4",
    draft: Draft = "auto",
    chat_template: Template = None,
) -> None:
    """Serve /v1/completions and /health."""
    from tunefork.server import listening

    with (
        listening.bind(host, port) as listener,
        tunefork.load(
            model, device=device, threads=threads, context=context, kv=kv, draft=draft, chat_template=chat_template
        ) as engine,
    ):
        say(str(engine))
        listening.serve(engine, listener, api_key)


@app.command()
def tune(
    model: Model,
    again: Annotated[bool, typer.Option("--again", help="Search anew, even if a profile is stored.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the profile as JSON.")] = False,
    threads: Threads = None,
    kv: Kv = "k8v4",
) -> None:
    """Tune a model's kernels for this machine if that is still to do, and show the result."""
    from tunefork.cli.report import print_profile
    from tunefork.engine.loading import load_model
    from tunefork.engine.options import Options

    loaded = load_model(model, Options(threads=threads, kv=kv), tune_again=again)
    loaded.team.close()
    say(loaded.summary)
    print_profile(loaded.profile, as_json)
