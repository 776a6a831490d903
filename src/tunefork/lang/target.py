"""What code is compiled for."""

import os
from dataclasses import dataclass
from typing import Any

from llvmlite import binding

from tunefork.errors import RequestError
from tunefork.lang.chips import X64, Arm64, Avx2, Portable


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str = ""  # empty for the architecture's baseline
    features: str = ""  # LLVM's form: "+avx2,-avx512f"

    @property
    def instructions(self) -> str:
        return "avx2" if self._has("avx2", "fma", "f16c") else "portable"

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    def chip(self, builder: Any) -> Portable:
        if self.architecture == "x86_64":
            return (Avx2 if self.instructions == "avx2" else X64)(builder, self._has("fma"))
        return Arm64(builder, True) if self.architecture == "aarch64" else Portable(builder, False)

    def _has(self, *names: str) -> bool:
        return {f"+{name}" for name in names} <= set(self.features.split(","))


def baseline_target() -> Target:
    """This machine's architecture with no optional instructions."""
    triple: str = binding.get_process_triple()
    return Target(triple + "-elf" if "windows" in triple else triple)  # LLVM's loader takes no COFF objects


def host_target() -> Target:
    """This chip, or its baseline when TUNEFORK_CPU is `portable`."""
    choice = os.environ.get("TUNEFORK_CPU", "").lower()
    if choice not in ("", "auto", "portable"):
        raise RequestError(f"TUNEFORK_CPU must be auto or portable, not {choice!r}")
    baseline = baseline_target()
    if choice == "portable" or baseline.architecture != "x86_64":
        return baseline
    return Target(baseline.triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
