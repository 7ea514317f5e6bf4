"""What a device's memory holds, as the fields of a `memory_measured` event."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from devwatch.agent import devices, tracking
from devwatch.agent.checkpoint.state import TrainingState, has_values, is_a, parameters_of, tensors_of
from devwatch.agent.inspection.usual_step import fullest_device, usual_step
from devwatch.agent.steps import steps


def training_tensors() -> list[Any]:
    """The weights and the optimizers' state. Buffers are not among them, since one may be a leak."""
    alive = TrainingState.of(tracking.alive())
    weights = [weight for model in alive.models for weight in model.parameters(recurse=False)]
    return [*weights, *(tensor for optimizer in alive.optimizers for tensor in _state_of(optimizer))]


def measure(shape: list[int] | None) -> dict[str, Any]:
    """Of the device on which this process holds most. `shape` is that of the batch in question."""
    (module, index), alive = fullest_device(), TrainingState.of(tracking.alive())
    kind = module.__name__.rpartition(".")[2]

    def size(tensors: Iterable[Any], *, anywhere: bool = False) -> int:
        local = {id(t): t.to_local() if is_a(t, "DTensor") else t for t in tensors if has_values(t)}.values()
        here = (t for t in local if anywhere or (t.device.type, t.device.index) == (kind, index))
        return sum((t._values() if t.is_sparse else t).nbytes for t in here)

    optimizers = steps.optimizers() or alive.optimizers
    trained = {o: [weight for weight in parameters_of(o) if weight.requires_grad] for o in optimizers}
    weights = [weight for weights in trained.values() for weight in weights]
    tensors = [*weights, *(tensor for model in alive.models for tensor in tensors_of(model))]
    states = {optimizer: size(_state_of(optimizer)) for optimizer in optimizers}
    full_states = [states[o] if steps.knows(o) else _state_copies(o) * size(trained[o]) for o in optimizers]
    free, total = module.mem_get_info(index)
    figures = next(figures for figures in devices.figures() if figures["index"] == index)
    return {
        "total_bytes": total,
        "outside_bytes": max(0, total - free - figures["reserved"]),
        "allocated_bytes": figures["allocated"],
        "reserved_bytes": figures["reserved"],
        "weights_bytes": size(tensors),
        "all_weights_bytes": size(tensors, anywhere=True),
        "gradients_bytes": size(weight.grad for weight in weights),
        "full_gradients_bytes": size(weights),
        "optimizer_bytes": sum(states.values()),
        "full_optimizer_bytes": sum(full_states),
        "update_bytes": sum(size(trained[o]) for o in optimizers if _updates_all_at_once(o)),
        "is_float32": any(weight.element_size() == 4 for weight in tensors[:1]),
        "batch_shape": _text(shape),
        "usual_shape": _text(usual_step.shape),
        "usual_peak_bytes": usual_step.peak_bytes,
        "base_bytes": usual_step.base_bytes,
        "keeps_gradients": usual_step.keeps_gradients,
    }


def _state_of(optimizer: Any) -> list[Any]:
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return [value for state in states for value in state.values() if has_values(value)]


def _state_copies(optimizer: Any) -> int:
    """How many tensors the first step makes for each weight. For an optimizer that is not torch's, 0."""
    settings = optimizer.defaults
    copies = {"Adagrad": 1, "RMSprop": 1} | dict.fromkeys(
        ("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta"), 2
    )
    extra = sum(bool(settings.get(name)) for name in ("momentum", "amsgrad", "centered"))
    return (
        copies.get(type(optimizer).__name__, 0) + extra
        if type(optimizer).__module__.startswith("torch.")
        else 0
    )


def _updates_all_at_once(optimizer: Any) -> bool:
    """On a GPU, Adam by default works on a temporary copy of one state for all weights."""
    settings = optimizer.defaults
    return is_a(optimizer, "Adam") and not settings.get("fused") and settings.get("foreach") is not False


def _text(shape: list[int] | None) -> str | None:
    return None if shape is None else "x".join(map(str, shape))
