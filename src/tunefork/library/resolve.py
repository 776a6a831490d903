"""Turns MODEL (a catalog id, a hub name, a GGUF file or a folder, with an optional `:type`) into a GGUF file."""

import difflib
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunefork.errors import ModelError
from tunefork.library import installed
from tunefork.library.catalog import Entry, catalog, drafter_revision, entry_for
from tunefork.library.elsewhere import Found, found_models
from tunefork.library.snapshot import Snapshot
from tunefork.library.variants import NoSuchVariantError, choose_variant, gguf_variants
from tunefork.progress import say

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(?<!\.gguf)(?<!\.safetensors)", re.ASCII)

_Fetch = Callable[[Sequence[str]], None]  # makes these files present


@dataclass(frozen=True)
class ResolvedModel:
    name: str  # for display
    path: Path  # a GGUF file; of a split model, any shard


def resolve_model(model: str | os.PathLike[str]) -> ResolvedModel:
    """Find a model, downloading and converting it on first use."""
    text = os.fspath(model)
    source, quant = _split_suffix(text)
    suffix = f":{quant.lower()}" if quant else ""
    if isinstance(model, str) and (entry := _catalog_entry(source)):
        return ResolvedModel(entry.id + suffix, _from_catalog(entry, quant))
    if path := _existing(source):
        return _from_path(path, quant)
    if isinstance(model, str) and _HUB_NAME.fullmatch(source):
        return ResolvedModel(source + suffix, _from_hub(source, quant, drafter_revision(source)))
    for known in installed.listing():
        if known.name.lower() == text.lower():
            return ResolvedModel(known.name, Path(known.path))
    for found in found_models():
        if found.name.lower() == text.lower().removesuffix(":latest"):
            return ResolvedModel(found.name, _in_place(found))
    near = difflib.get_close_matches(source.lower()[:100], catalog())
    hint = f"Did you mean {' or '.join(near)}?" if near else "`tunefork discover` lists those, such as smollm2-360m."
    raise ModelError(
        f"cannot find the model {text!r:.300}: it is not a file or folder, a hub name (owner/name) "
        f"or a catalog id. {hint}"
    )


def anchored(model: str) -> str:
    """A name for the same model that holds in any working folder."""
    source, quant = _split_suffix(model)
    if _catalog_entry(source) or not os.path.lexists(source):
        return model
    return f"{Path(source).absolute()}:{quant}" if quant else str(Path(source).absolute())


def _catalog_entry(source: str) -> Entry | None:
    return None if ":" in source else entry_for(source)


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


def _from_catalog(entry: Entry, quant: str | None) -> Path:
    hashes = {name: digest for variant in entry.variants for name, digest in variant.hashes.items()}
    return _from_hub(entry.repo, quant or entry.variants[0].quant, entry.revision, hashes, entry)


def _from_hub(
    repo: str, quant: str | None, revision: str | None, hashes: Mapping[str, str] = {}, entry: Entry | None = None
) -> Path:
    """Any revision that is on this machine will do. `revision` and `hashes` pin what is downloaded."""

    def choose(snapshot: Snapshot, fetch: _Fetch) -> Path:
        pinned = [x.files[0] for x in entry.variants if x.files and x.quant == str(quant).lower()] if entry else []
        named = [name for name in pinned if name.endswith(".gguf") and name in snapshot.names]
        return _from_files(repo, snapshot.folder, snapshot.names, named[0] if named else quant, fetch)

    for snapshot in sorted(Snapshot.stored(repo), key=lambda snapshot: snapshot.revision != revision):
        with suppress(_NotHereError, NoSuchVariantError):  # a later revision may have it
            return choose(snapshot, partial(_require_here, snapshot))
    if found := _elsewhere(repo, quant):
        return _in_place(found)

    from tunefork.library import hub

    snapshot = hub.latest_snapshot(repo, revision)
    return choose(snapshot, partial(hub.download, snapshot, hashes=hashes))


def _elsewhere(repo: str, quant: str | None) -> Found | None:
    copies = [found for found in found_models() if found.source.lower() == repo.lower()]
    if exact := [found for found in copies if found.suffix == (quant and quant.lower())]:
        return exact[0]
    by_file = {found.files[0].name: found for found in reversed(copies)}
    with suppress(ModelError):
        return by_file[choose_variant(gguf_variants(by_file), quant, repo)[0]]
    return None


def _in_place(found: Found) -> Path:
    say(f"Using {found.program}'s file {found.files[0]}")
    return found.files[0]


class _NotHereError(Exception):
    """A stored snapshot lacks a file that is needed, so the hub must be asked."""


def _require_here(snapshot: Snapshot, names: Sequence[str]) -> None:
    if snapshot.missing(names):
        raise _NotHereError


def _from_files(source: str, folder: Path, names: list[str], quant: str | None, fetch: _Fetch) -> Path:
    """Choose among the files of a folder or repository. `fetch` makes some of them present in `folder`."""
    variants = gguf_variants(names)
    if "model.safetensors" in names or "model.safetensors.index.json" in names:
        from tunefork.library.converted import DEFAULT_TYPE, TYPES, converted  # these import NumPy
        from tunefork.library.folder import SETTINGS_FILES, ModelFolder

        if (type_name := (quant or DEFAULT_TYPE).lower()) in TYPES:
            fetch([name for name in SETTINGS_FILES if name in names])
            model = ModelFolder(folder)  # refuses an unknown family before its weights are downloaded
            fetch(model.weight_files)
            return converted(model, type_name, source)
        if not variants:
            raise ModelError(
                f"{source} holds safetensors, which cannot be converted to {quant!r:.40}. "
                f"Use one of {', '.join(TYPES)}, or a GGUF file that is already quantized."
            )
    if not variants:
        raise ModelError(f"{source} holds no model: it has no GGUF file, model.safetensors or index of such files")
    files = choose_variant(variants, quant, source)
    fetch(files)
    return folder / files[0]
