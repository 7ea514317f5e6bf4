"""Cheap samples of tensors, to tell later whether they are still the same."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import ref

from devwatch.agent import devices
from devwatch.agent.checkpoint.state import is_a, parameters_of

_WEIGHT_BYTES, _INPUT_VALUES, _INPUT_TENSORS = 256, 4096, 16


class WeightSample:
    """A few of the weights as the last optimizer call left them.

    A tensor's version counter would be cheaper, but EMA libraries write through `.data`, which hides from it.
    """

    def __init__(self) -> None:
        self._optimizer = 0
        self._weight: ref[Any] | None = None
        self._values: Any = None

    def take(self, optimizer: Any) -> None:
        if self._optimizer != id(optimizer):
            self._optimizer = id(optimizer)
            updated = (p for p in reversed(parameters_of(optimizer)) if p.grad is not None and _is_dense(p))
            self._weight = next(map(ref, updated), None)
        self._values = self._read()

    def has_changed(self) -> bool:
        then, now = self._values, self._read()
        if then is None or now is None:
            return False
        return bool(then != now) if type(then) is type(now) is bytes else _as_list(then) != _as_list(now)

    def _read(self) -> Any:
        weight = self._weight() if self._weight else None
        if weight is None or not (address := weight.data_ptr()):  # FSDP frees a weight between uses
            return None
        if weight.is_cpu:
            # Unlike ctypes.string_at, this makes no foreign call, which is slow on cold caches.
            return (ctypes.c_char * min(weight.nbytes, _WEIGHT_BYTES)).from_address(address).raw
        if devices.capturing():
            return None
        count = min(weight.nbytes, _WEIGHT_BYTES) // weight.itemsize
        return weight.detach().as_strided((count,), (1,)).clone()  # few calls, and no wait for the device


def input_digest(inputs: Any) -> int | None:
    """Of the tensors that a forward pass was given. None if they cannot be read."""
    with contextlib.suppress(RuntimeError):
        digest = 0
        for tensor, _ in zip(_tensors_in(inputs), range(_INPUT_TENSORS), strict=False):
            flat = tensor.detach().reshape(-1)
            digest = zlib.crc32(repr(flat[:: len(flat) // _INPUT_VALUES | 1].tolist()).encode(), digest)
        return digest
    return None


def _tensors_in(value: Any, depth: int = 4) -> Iterator[Any]:
    if isinstance(value, sys.modules["torch"].Tensor):
        if not is_a(value, "DTensor"):
            yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part, depth - 1)


def _is_dense(weight: Any) -> bool:
    torch = sys.modules["torch"]
    is_plain = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.layout is torch.strided
    return is_plain and weight.dim() > 0 and weight.is_contiguous()


def _as_list(values: Any) -> list[int]:
    return list(values if type(values) is bytes else values.view(sys.modules["torch"].uint8).tolist())
