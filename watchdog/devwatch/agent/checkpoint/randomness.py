"""The states of the global random generators, as tensors and plain values."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

from devwatch.agent.checkpoint.state import parameters_of


def capture(optimizers: Iterable[Any]) -> dict[str, Any]:
    torch = sys.modules["torch"]
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, key, *rest = numpy_random.get_state()
        states["numpy"] = (name, key.tolist(), *rest)
    states["devices"] = [(d.type, getattr(torch, d.type).get_rng_state(d)) for d in _devices(optimizers)]
    return states


def restore(states: dict[str, Any], optimizers: Iterable[Any]) -> None:
    torch = sys.modules["torch"]
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"].clone())
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(states["numpy"])
    for device, (kind, state) in zip(_devices(optimizers), states["devices"], strict=False):
        if device.type == kind:
            getattr(torch, kind).set_rng_state(state.clone(), device)


def _devices(optimizers: Iterable[Any]) -> list[Any]:
    """Only those that hold weights, so that no other is initialised."""
    torch = sys.modules["torch"]
    devices = {parameter.device for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return sorted((d for d in devices if hasattr(getattr(torch, d.type, None), "get_rng_state")), key=str)
