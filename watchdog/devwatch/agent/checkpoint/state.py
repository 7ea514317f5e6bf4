"""Finding what a script trains: its models, optimizers, schedulers and gradient scalers."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from devwatch.agent import tracking
from devwatch.agent.checkpoint import script
from devwatch.agent.frameworks import HIDING_MODULES
from devwatch.agent.steps import steps

Layout = Literal["replicated", "sharded", "per_rank"]

# Kinds are told by class name, so that no library is imported to ask.
_KINDS = {
    "Module": "models",
    "Optimizer": "optimizers",
    "LRScheduler": "schedulers",
    "ReduceLROnPlateau": "schedulers",
    "Scheduler": "schedulers",  # timm's
    "GradScaler": "scalers",
}
_DELEGATES = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
_SHARDED = ("FullyShardedDataParallel", "FSDPModule", "DTensor")


@dataclass
class TrainingState:
    models: list[Any] = field(default_factory=list)
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)
    scalers: list[Any] = field(default_factory=list)
    extras: list[Any] = field(default_factory=list)  # anything else that was passed to `resume`
    replicated: bool = False  # DDP keeps every trained weight equal on all ranks
    hidden_by: str | None = None  # an engine that keeps the real state to itself

    @classmethod
    def of(cls, objects: Iterable[Any]) -> TrainingState:
        training = cls()
        for found in map(_undelegated, objects):
            getattr(training, _kind(type(found)) or "extras").append(found)
        return training

    @property
    def sharded(self) -> bool:
        parts = (part for model in self.models for part in (*model.modules(), *model.parameters()))
        return any(is_a(part, name) for part in parts for name in _SHARDED)

    def layout(self, ranks: int) -> Layout:
        if self.sharded:
            return "sharded"
        return "replicated" if self.replicated or ranks == 1 else "per_rank"

    def size(self) -> int:
        """About how many bytes this process holds of it."""
        tensors = [tensor for model in self.models for tensor in tensors_of(model)]
        for optimizer in self.optimizers:
            tensors += parameters_of(optimizer)
            tensors += [
                v for state in optimizer.state.values() if isinstance(state, dict) for v in state.values()
            ]
        distinct = {id(t): t for t in tensors if has_values(t)}.values()
        local = [t.to_local() if is_a(t, "DTensor") else t for t in distinct]
        return sum(t.numel() * t.element_size() for t in local)

    def loose_parameters(self, optimizer: Any) -> dict[int, Any]:
        """The tensors that `optimizer` trains and no model holds, by their place in it."""
        held = {id(tensor) for model in self.models for tensor in model.parameters()}
        return {index: p for index, p in enumerate(parameters_of(optimizer)) if id(p) not in held}


def find_state(named: TrainingState | None = None, optimizers: list[Any] | None = None) -> TrainingState:
    """What was passed to `resume`, in that order, then the optimizers that have stepped, and what goes with them."""
    named = named or TrainingState.of(script.named_objects())
    alive = TrainingState.of(tracking.alive())
    optimizers = _distinct([*named.optimizers, *(optimizers or steps.optimizers())])
    trained = [id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)]
    synchronized = {id(p) for m in alive.models if is_a(m, "DistributedDataParallel") for p in m.parameters()}
    return TrainingState(
        models=_whole_models(named.models, alive.models, trained),
        optimizers=optimizers,
        schedulers=_distinct([*named.schedulers, *_schedulers_of(optimizers, alive.schedulers)]),
        scalers=_distinct([*named.scalers, *(scaler for scaler in alive.scalers if scaler.is_enabled())]),
        extras=named.extras,
        replicated=synchronized.issuperset(trained),
        hidden_by=next((v for k, v in HIDING_MODULES.items() if any(is_a(m, k) for m in alive.models)), None),
    )


def is_a(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(value).__mro__)


def has_values(value: Any) -> bool:
    """Whether it is a tensor, and neither a lazy module's placeholder nor on the meta device."""
    torch = sys.modules["torch"]
    return isinstance(value, torch.Tensor) and not (torch.nn.parameter.is_lazy(value) or value.is_meta)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensors_of(model: Any) -> list[Any]:
    return [*model.parameters(), *model.buffers()]


def _whole_models(named: list[Any], alive: list[Any], trained: list[int]) -> list[Any]:
    """The outermost modules that add any tensor; trained ones first, in their optimizers' order."""
    places = {identity: place for place, identity in enumerate(trained)}
    alive = [module for module in alive if not _is_compilers(module, places)]
    children = {id(child) for module in alive for child in module.children()}
    roots = [module for module in alive if id(module) not in children]
    holdings = {id(root): {id(t) for t in tensors_of(root) if has_values(t)} for root in roots}
    covered = {id(tensor) for model in named for tensor in tensors_of(model)}
    found = []
    for root in sorted(roots, key=lambda root: -len(holdings[id(root)])):
        if not holdings[id(root)] <= covered:
            covered |= holdings[id(root)]
            found.append(root)
    found.sort(key=lambda root: min(places.get(tensor, len(trained)) for tensor in holdings[id(root)]))
    return [*named, *found]


def _is_compilers(module: Any, trained: Container[int]) -> bool:
    """torch.compile leaves graphs behind that are modules too. A script's own traced model is trained."""
    return is_a(module, "GraphModule") and (
        hasattr(module, "compile_subgraph_reason") or not any(id(p) in trained for p in module.parameters())
    )


def _schedulers_of(optimizers: list[Any], alive: list[Any]) -> list[Any]:
    chained = {id(inner) for outer in alive for inner in getattr(outer, "_schedulers", ())}
    return [
        scheduler
        for optimizer in optimizers
        for scheduler in alive
        if _undelegated(getattr(scheduler, "optimizer", None)) is optimizer and id(scheduler) not in chained
    ]


def _undelegated(value: Any) -> Any:
    attribute = _DELEGATES.get(type(value).__name__)
    return _undelegated(getattr(value, attribute)) if attribute else value


def _distinct(objects: list[Any]) -> list[Any]:
    return list({id(found): found for found in objects}.values())


def _kind(kind: type) -> str | None:
    """Only classes that come from torch or timm count: `Module` and `Scheduler` are common names."""
    for base in kind.__mro__:
        if base.__name__ in _KINDS and str(base.__module__).startswith(("torch.", "timm.")):
            return _KINDS[base.__name__] if hasattr(base, "state_dict") else None
    return None
