"""Writes a safetensors model as one GGUF file, a slab of rows at a time."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tunefork.errors import ModelError
from tunefork.library.disk import require_space
from tunefork.library.folder import ModelFolder
from tunefork.progress import progress
from tunefork.quant.types import F32, Q8_0, TensorType, dequantize
from tunefork.weights.checkpoint import Tensor

_SLAB_WEIGHTS = 2**18  # small enough that NumPy's temporaries stay in the processor's cache


@dataclass(frozen=True)
class _Output:
    source: Tensor
    order: NDArray[np.intp] | None  # of the first axis
    type: TensorType

    @property
    def nbytes(self) -> int:
        return self.type.row_bytes(math.prod(self.source.shape))


def convert(model: ModelFolder, kind: TensorType | None, path: Path, title: str) -> None:
    """Write `model` to `path` with matrices of type `kind`, or as they are stored if it is None."""
    settings, extras = model.family.convert_config(model.config)
    metadata = settings | model.tokenizer_settings()
    outputs = _outputs(model, kind)
    total = sum(output.nbytes for output in outputs.values())
    require_space(path.parent, total, title)

    with closing(gguf.GGUFWriter(path, model.family.architecture)) as writer, progress(title, total) as advance:
        _add_settings(writer, metadata)
        for name, values in extras.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for name, output in outputs.items():
            raw_type = gguf.GGMLQuantizationType(output.type.gguf_id)
            writer.add_tensor_info(name, output.source.shape, np.dtype(np.float32), output.nbytes, raw_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        assert writer.fout is not None
        file = writer.fout[0]  # the writer itself takes only whole tensors
        for slabs in [*([values] for values in extras.values()), *map(_slabs, outputs.values())]:
            writer.write_padding(file, file.tell())
            for slab in slabs:
                advance(file.write(slab.tobytes()))
        writer.write_padding(file, file.tell())


def _outputs(model: ModelFolder, kind: TensorType | None) -> dict[str, _Output]:
    renamed: dict[str, tuple[Tensor, NDArray[np.intp] | None]] = {}
    for tensor in model.tensors():
        if (target := model.family.convert_tensor(tensor.name, tensor.shape, model.config)) is not None:
            name, order = target
            if name in renamed:
                raise ModelError(f"{tensor.path} is damaged: tensor {tensor.name!r} appears twice in the model")
            renamed[name] = tensor, order
    head = "output.weight" if "output.weight" in renamed else "token_embd.weight"
    return {
        name: _Output(tensor, order, _type(tensor, kind, name == head)) for name, (tensor, order) in renamed.items()
    }


def _type(tensor: Tensor, kind: TensorType | None, is_head: bool) -> TensorType:
    if len(tensor.shape) == 1:
        return F32
    if kind is None or tensor.shape[-1] % kind.block:
        return tensor.type
    return Q8_0 if is_head and kind.quantized else kind  # errors in the head go straight into the logits


def _slabs(output: _Output) -> Iterator[NDArray[Any]]:
    source = output.source
    order = np.arange(source.shape[0]) if output.order is None else output.order
    if len(source.shape) == 1:
        yield _encode(dequantize(source.read(), source.type)[:, order], output)
        return
    depth = math.prod(source.shape[1:-1])  # stored rows for each index of the first axis
    step = max(1, _SLAB_WEIGHTS // math.prod(source.shape[1:]))
    for start in range(0, len(order), step):
        wanted = order[start : start + step]
        first, count = int(wanted.min()), int(np.ptp(wanted)) + 1
        stored = source.read(first * depth, count * depth).reshape(count, depth, -1)[wanted - first]
        yield _encode(dequantize(stored, source.type), output)


def _encode(values: NDArray[np.float32], output: _Output) -> NDArray[Any]:
    source = output.source
    if not np.isfinite(values).all():
        raise ModelError(f"{source.path} is damaged: tensor {source.name!r} holds NaN or infinity")
    with np.errstate(all="ignore"):
        encoded = gguf.quantize(values, gguf.GGMLQuantizationType(output.type.gguf_id))
        may_overflow = np.abs(values).max() > np.finfo(np.float16).max  # block scales are half-precision too
        if may_overflow and not np.isfinite(dequantize(encoded.view(np.uint8), output.type)).all():
            raise ModelError(f"tensor {source.name!r} has values too large for {output.type}. Use the type none.")
    return encoded


def _add_settings(writer: gguf.GGUFWriter, metadata: Mapping[str, Any]) -> None:
    for key, value in metadata.items():
        if type(value) is int:
            if not 0 <= value < 2**32:
                raise ModelError(f"config.json gives {value} for {key}, which is out of range")
            writer.add_uint32(key, value)
        elif key != "general.architecture":  # the writer has added it
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
