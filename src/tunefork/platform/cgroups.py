"""The limits that Linux control groups, of either version, put on this process. Elsewhere there are none."""

from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores."""
    quotas = []
    for group in _groups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit(root: Path = Path("/")) -> int | None:
    limits = [word for group in _groups(root, "memory") for word in _memory_limit(group) if word.isdecimal()]
    return min(map(int, limits), default=None)


def memory_headroom(root: Path = Path("/")) -> int | None:
    """Bytes left under the tightest limit. Cached files count as free, since the kernel drops them first."""
    headrooms = []
    for group in _groups(root, "memory"):
        if not ((limit := _memory_limit(group)) and limit[0].isdecimal()):
            continue
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if used and used[0].isdecimal():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2]))
            cached = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
            headrooms.append(max(0, int(limit[0]) - int(used[0]) + cached))
    return min(headrooms, default=None)


def _memory_limit(group: Path) -> list[str]:
    return _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors. In a container only the mount's top may exist."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (OSError, ValueError):
        return []
