"""What a GPU kernel is printed for."""

from dataclasses import dataclass
from typing import Literal

from tunefork.lang.simt.cuda import Cuda
from tunefork.lang.simt.dialect import Dialect
from tunefork.lang.simt.msl import Msl
from tunefork.lang.simt.wgsl import Wgsl

DIALECTS: dict[str, Dialect] = {"wgsl": Wgsl(), "cuda": Cuda(), "msl": Msl()}


@dataclass(frozen=True)
class Target:
    dialect: Literal["wgsl", "cuda", "msl"]
    lanes: int = 32  # so many neighbouring threads are sure to share a subgroup; 1 does without subgroups
    matrix_units: bool = False
    overlap: bool = False  # whether a kernel may start while those before it run

    @property
    def fragments(self) -> bool:
        """Whether kernels can fill the matrix units' operands themselves, in registers."""
        return self.matrix_units and self.dialect == "cuda"
