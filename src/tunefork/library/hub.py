"""Lists and downloads repositories with `huggingface_hub`. A model that is already here never imports this."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any

from huggingface_hub import HfApi, HfFileMetadata, constants, errors, hf_hub_url
from huggingface_hub.utils.tqdm import tqdm

from tunefork import home
from tunefork.errors import DownloadError, ResourceError, TuneforkError
from tunefork.library.disk import require_space
from tunefork.library.snapshot import Snapshot
from tunefork.progress import format_bytes, progress


def latest_snapshot(repo: str) -> Snapshot:
    with _client(repo) as api:
        info = api.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    if not re.fullmatch(r"[0-9a-f]{40,64}", info.sha or ""):
        raise DownloadError(f"cannot download {repo}: {api.endpoint} does not answer like a model hub")
    names = [file.rfilename for file in info.siblings or [] if _stays_inside(file.rfilename)]
    return Snapshot(repo, str(info.sha), names)


def download(snapshot: Snapshot, names: Sequence[str]) -> None:
    """Fetch those of `names` that are not here yet. A file counts as here only once it is verified."""
    repo, revision = snapshot.repo, snapshot.revision
    if absent := [name for name in names if name not in snapshot.names]:
        raise DownloadError(f"{repo} lacks the file {absent[0]}, which the model needs")
    with _client(repo) as api:
        snapshot.folder.mkdir(parents=True, exist_ok=True)
        with home.locked(snapshot.record):
            snapshot.sizes = (Snapshot.load(repo, revision) or snapshot).sizes  # another process may have been first
            urls = {
                name: hf_hub_url(repo, name, revision=revision, endpoint=api.endpoint)
                for name in snapshot.missing(names)
            }
            files = {
                name: api.get_hf_file_metadata(url=url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
                for name, url in urls.items()
            }
            if not files:
                return
            total = sum(file.size or 0 for file in files.values())
            require_space(snapshot.folder, total, f"Downloading {repo}")
            for leftover in snapshot.folder.rglob("*.incomplete"):  # of a process that was killed
                leftover.unlink()
            with progress(f"Downloading {repo} ({format_bytes(total)})", total) as advance:
                for name, file in files.items():
                    _download_file(api, snapshot, name, file, advance)


def _download_file(
    api: HfApi, snapshot: Snapshot, name: str, file: HfFileMetadata, advance: Callable[[float], None]
) -> None:
    class Bar(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

        def update_transfer(self, *_: object, **__: object) -> None:
            """Without these two methods, Xet downloads would open a second bar and count each byte twice."""

        set_transfer_postfix_str = update_transfer

    path = snapshot.folder / name
    path.unlink(missing_ok=True)
    api.hf_hub_download(snapshot.repo, name, revision=snapshot.revision, local_dir=snapshot.folder, tqdm_class=Bar)
    if re.fullmatch(r"[0-9a-f]{64}", file.etag or ""):  # the hub tags large files with their SHA-256
        with path.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        if digest != file.etag:
            path.unlink()
            raise DownloadError(f"{name} of {snapshot.repo} arrived damaged: its SHA-256 is wrong. Try again.")
    snapshot.sizes[name] = path.stat().st_size
    snapshot.save()


def _stays_inside(name: str) -> bool:
    path = PureWindowsPath(name)  # knows both separators, and drives
    return name.isprintable() and not path.anchor and ".." not in path.parts


@contextmanager
def _client(repo: str) -> Iterator[HfApi]:
    """A client that sends no telemetry, and whose every failure is one line."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield api
    except TuneforkError:
        raise
    except Exception as error:  # the client passes on the errors of its HTTP and transfer libraries
        raise _explain(error, repo, api.endpoint) from None
    finally:
        logger.setLevel(level)


def _explain(error: Exception, repo: str, endpoint: str) -> TuneforkError:
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(f"{repo} is gated. Accept its terms at {endpoint}/{repo}, then set HF_TOKEN.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return DownloadError(f"{repo} is not on this machine, and HF_HUB_OFFLINE forbids downloads")
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 404) and not isinstance(error, errors.EntryNotFoundError):
            return DownloadError(
                f"cannot find the model {repo}: it is not a file or folder, and {endpoint} has no such repository "
                "(a private one needs HF_TOKEN)"
            )
        return DownloadError(f"cannot download {repo}: {endpoint} answered {status} {error.response.reason_phrase}")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return ResourceError(f"cannot store {repo}: {error}")
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return DownloadError(f"cannot download {repo} from {endpoint}: {reason.rstrip('.')}. Check the network.")
