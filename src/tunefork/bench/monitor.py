"""Watches an engine's processes and the machine from outside, as far as the OS allows."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tunefork.bench.engines import family
from tunefork.bench.receipts import Footprint
from tunefork.platform.sockets import is_loopback

_SECONDS = 0.5  # between samples, each of which takes a few milliseconds from the engine
_MOST_POINTS = 600
_POWERCAP = Path("/sys/class/powercap")


def memory_of(processes: list[psutil.Process]) -> int | None:
    """On Linux the proportional set size, which counts a shared page once. Elsewhere the resident size."""
    sizes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            try:
                sizes.append(process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss)  # type: ignore[attr-defined, unused-ignore]
            except psutil.AccessDenied:
                return None
    return sum(sizes) or None


def outside_connections(processes: list[psutil.Process]) -> set[str] | None:
    """Those that they opened, and not those that they accepted."""
    try:
        links = [link for process in processes for link in process.net_connections("inet")]
    except psutil.Error:
        return None
    served = {link.laddr.port for link in links if link.status == psutil.CONN_LISTEN}
    peers = (link.raddr for link in links if link.raddr and link.laddr.port not in served)
    return {f"{peer.ip} port {peer.port}" for peer in peers if peer and not is_loopback(peer.ip)} if processes else None


class EnergyMeter:
    """The CPU packages' counters on Linux, which wrap around, and which usually only root may read."""

    def __init__(self, folder: Path = _POWERCAP) -> None:
        self._zones = [zone for zone in folder.glob("*-rapl:*") if zone.name.count(":") == 1]
        self._last: dict[Path, int] = {}
        self.joules: float | None = None

    def read(self) -> None:
        for zone in self._zones:
            with suppress(OSError, ValueError):
                if (zone / "name").read_text().startswith("package"):
                    now, wrap = (int((zone / name).read_text()) for name in ("energy_uj", "max_energy_range_uj"))
                    if spent := (now - self._last.get(zone, now)) % (wrap + 1):
                        self.joules = (self.joules or 0) + spent / 1e6
                    self._last[zone] = now


class _Watcher:
    def __init__(self, pid: int, footprint: Footprint) -> None:
        self._pid, self._footprint, self._start = pid, footprint, time.perf_counter()
        self._meter, self._clocks = EnergyMeter(), list[float]()

    def sample(self) -> None:
        processes, seen = family(self._pid), self._footprint
        if size := memory_of(processes):
            seen.memory.append((round(time.perf_counter() - self._start, 2), size))
        if len(seen.memory) > _MOST_POINTS:  # halved in a way that keeps the peak
            seen.memory = [max(seen.memory[at : at + 2], key=lambda x: x[1]) for at in range(0, len(seen.memory), 2)]
        if (peers := outside_connections(processes)) is not None:
            seen.outside_connections = sorted(peers.union(seen.outside_connections or ()))
        self._meter.read()
        seen.joules = self._meter.joules
        with suppress(AttributeError, OSError, NotImplementedError):  # these two are missing on some systems
            readings = [sensor.current for chip in psutil.sensors_temperatures().values() for sensor in chip]
            seen.celsius = max(filter(None, [*readings, seen.celsius]), default=None)
        with suppress(AttributeError, OSError, NotImplementedError):
            if psutil.LINUX and (clock := psutil.cpu_freq()) and clock.max:  # otherwise it is a constant of the chip
                self._clocks.append(clock.current)
                seen.megahertz = statistics.fmean(self._clocks)


@contextmanager
def watching(pid: int | None, footprint: Footprint) -> Iterator[None]:
    """Without a process the engine may be on another machine, and then this one's sensors say nothing of it."""
    if pid is None:
        yield
        return
    watcher, done = _Watcher(pid, footprint), threading.Event()

    def watch() -> None:
        watcher.sample()
        while not done.wait(_SECONDS):
            watcher.sample()

    thread = threading.Thread(target=watch, name="tunefork-bench-monitor", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        watcher.sample()
