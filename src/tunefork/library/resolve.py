"""Turns MODEL (a catalog id, a hub name, a GGUF file or a folder, with an optional `:type`) into a GGUF file."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunefork.errors import ModelError
from tunefork.library import installed
from tunefork.library.catalog import catalog
from tunefork.library.converted import DEFAULT_TYPE, TYPES, converted
from tunefork.library.folder import INDEX, SETTINGS_FILES, WEIGHTS, ModelFolder
from tunefork.library.snapshot import Snapshot
from tunefork.library.variants import NoSuchVariantError, choose_variant, gguf_variants

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(?<!\.gguf)(?<!\.safetensors)", re.ASCII)


@dataclass(frozen=True)
class ResolvedModel:
    name: str  # for display
    path: Path  # a GGUF file; of a split model, any shard


def resolve_model(model: str | os.PathLike[str]) -> ResolvedModel:
    """Find a model, downloading and converting it on first use."""
    text = os.fspath(model)
    source, quant = _split_suffix(text)
    suffix = f":{quant.lower()}" if quant else ""
    repos = catalog()
    if isinstance(model, str) and source.lower() in repos:
        return ResolvedModel(source.lower() + suffix, _from_hub(repos[source.lower()], quant))
    if path := _existing(source):
        return _from_path(path, quant)
    if isinstance(model, str) and _HUB_NAME.fullmatch(source):
        return ResolvedModel(source + suffix, _from_hub(source, quant))
    for known in installed.listing():
        if known.name.lower() == text.lower():
            return ResolvedModel(known.name, Path(known.path))
    raise ModelError(
        f"cannot find the model {text!r:.300}: it is not a file or folder, a hub name (owner/name) "
        f"or a catalog id ({', '.join(repos)})"
    )


def _split_suffix(text: str) -> tuple[str, str | None]:
    """A colon starts a suffix, unless it follows a drive letter or is part of an existing path."""
    source, _, quant = text.rpartition(":")
    if not source or _existing(text) or (len(source) == 1 and not _existing(source)) or quant.startswith(("/", "\\")):
        return text, None
    return source, quant or None


def _existing(text: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # a name that is too long, or the home of an unknown user
        if text and (path := Path(text).expanduser()).exists():
            return path.resolve() if path.is_dir() else path.absolute()  # a link to a shard must keep its name
    return None


def _from_path(path: Path, quant: str | None) -> ResolvedModel:
    if path.suffix == ".safetensors" and not path.is_dir():
        path = path.parent
    if not path.is_dir():
        if quant:
            raise ModelError(
                f"{path} is used as it is stored. Leave out ':{quant}', which is for folders and hub names."
            )
        return ResolvedModel(path.name.removesuffix(".gguf"), path)
    names = [file.name for file in path.glob("*")]
    name = path.name + (f":{quant.lower()}" if quant else "")
    return ResolvedModel(name, _from_files(str(path), path, names, quant, fetch=lambda _: None))


def _from_hub(repo: str, quant: str | None) -> Path:
    for snapshot in Snapshot.stored(repo):
        with suppress(_NotHereError, NoSuchVariantError):  # a later revision may have it
            return _from_files(repo, snapshot.folder, snapshot.names, quant, partial(_require_here, snapshot))

    from tunefork.library import hub

    snapshot = hub.latest_snapshot(repo)
    return _from_files(repo, snapshot.folder, snapshot.names, quant, partial(hub.download, snapshot))


class _NotHereError(Exception):
    """A stored snapshot lacks a file that is needed, so the hub must be asked."""


def _require_here(snapshot: Snapshot, names: Sequence[str]) -> None:
    if snapshot.missing(names):
        raise _NotHereError


def _from_files(
    source: str, folder: Path, names: list[str], quant: str | None, fetch: Callable[[Sequence[str]], None]
) -> Path:
    """Choose among the files of a folder or repository. `fetch` makes some of them present in `folder`."""
    type_name = (quant or DEFAULT_TYPE).lower()
    has_safetensors = WEIGHTS in names or INDEX in names
    if has_safetensors and type_name in TYPES:
        fetch([name for name in SETTINGS_FILES if name in names])
        model = ModelFolder(folder)  # refuses an unknown family before its weights are downloaded
        fetch(model.weight_files)
        return converted(model, type_name, source)
    if variants := gguf_variants(names):
        files = choose_variant(variants, quant, source)
        fetch(files)
        return folder / files[0]
    if has_safetensors:
        raise ModelError(
            f"{source} holds safetensors, which cannot be converted to {quant!r:.40}. "
            f"Use one of {', '.join(TYPES)}, or a GGUF file that is already quantized."
        )
    raise ModelError(f"{source} holds no model: it has no GGUF file, {WEIGHTS} or {INDEX}")
