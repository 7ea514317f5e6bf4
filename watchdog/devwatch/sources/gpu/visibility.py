"""Which devices a job can see, as each vendor interprets the job's environment. No I/O.

Where the environment does not settle it, every device that the job might see is kept.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from devwatch.model import Reading

VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "ZE_FLAT_DEVICE_HIERARCHY",
    "MPS_VISIBLE_DEVICES",
)

Environ = Mapping[str, str]
Slot = list[Reading]  # the readings that one of the job's device numbers may stand for


def variables_in(environ: Environ) -> dict[str, str]:
    """The variables of `environ` that select devices."""
    return {name: value for name in VARIABLES if (value := environ.get(name)) is not None}


def visible(readings: Sequence[Reading], environ: Environ) -> list[Reading]:
    """The device readings that a job can see, each kind in the job's own order."""
    kinds = dict.fromkeys(reading.kind for reading in readings if reading.is_device)
    slots = [slot for kind in kinds for slot in _slots(kind, readings, environ)]
    return list({reading.pool: reading for slot in slots for reading in slot}.values())


def match(figure: Mapping[str, Any], readings: Sequence[Reading], environ: Environ) -> Reading | None:
    """The device that an agent's allocator statistics, `figure`, belong to. None if that is ambiguous."""
    if named := by_uuid(figure, readings):
        return named
    kind, index = str(figure.get("kind")), figure.get("index")
    if isinstance(own := figure.get("environ"), dict):  # a script may set the variables after it starts
        environ = {name: str(value) for name, value in own.items()}
    slots = _slots(kind, readings, environ)
    if isinstance(index, int) and 0 <= index < len(slots) and len(slots[index]) == 1:
        return slots[index][0]
    return None


def by_uuid(figure: Mapping[str, Any], readings: Sequence[Reading]) -> Reading | None:
    kind, uuid = figure.get("kind"), figure.get("uuid")
    named = [
        r for r in readings if uuid and r.kind == kind and r.pool in (uuid, f"GPU-{uuid}", f"MIG-{uuid}")
    ]
    return named[0] if len(named) == 1 else None


def card_index(reading: Reading) -> int:
    """The driver's index: 0 for cuda:0, and for its slice cuda:0.1."""
    return int(reading.source.partition(":")[2].partition(".")[0])


def _slots(kind: str, readings: Sequence[Reading], environ: Environ) -> list[Slot]:
    cards: dict[int, Slot] = {}
    for reading in readings:
        if reading.kind == kind and reading.is_device:
            cards.setdefault(card_index(reading), []).append(reading)
    in_order = [cards.get(index, []) for index in range(max(cards, default=-1) + 1)]
    return _RULES[kind](in_order, environ) if kind in _RULES else in_order


def _cuda(cards: list[Slot], environ: Environ) -> list[Slot]:
    everything = [reading for card in cards for reading in card]
    # CUDA numbers the fastest first and NVML goes by PCI address, so they agree only among equal cards.
    models = {reading.name for reading in everything if reading.name and "." not in reading.source}
    if len(models) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        numbered = [everything] * len(cards)
    else:
        numbered = cards
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return numbered
    chosen: dict[str, Slot] = {}
    for entry in _entries(environ["CUDA_VISIBLE_DEVICES"]):
        if number := re.match(r"\+?(\d{1,9})", entry):  # read as strtoul does: "1gpu" is 1
            key, slot = str(int(number[1])), _at(numbered, int(number[1]))
        else:
            key, slot = entry, _by_nvidia_uuid(everything, entry)
        if not slot:
            break
        if key in chosen:
            return []
        chosen[key] = slot
    return list(chosen.values())


def _by_nvidia_uuid(readings: Slot, prefix: str) -> Slot:
    if not prefix.startswith(("GPU-", "MIG-")):
        return []
    if named := [reading for reading in readings if reading.pool.startswith(prefix)]:
        return named if len(named) == 1 else []
    # No known UUID matches. It may name an unidentified GPU, or the GPU that holds some MIG slices.
    # The older form of a slice's name, MIG-GPU-<uuid>/1/0, also has that GPU's UUID.
    may_name_parent = prefix.startswith(("GPU-", "MIG-GPU-"))
    return [r for r in readings if r.pool == r.source or (may_name_parent and "." in r.source)]


def _rocm(cards: list[Slot], environ: Environ) -> list[Slot]:
    if "ROCR_VISIBLE_DEVICES" in environ:
        cards = _rocm_selection(cards, environ["ROCR_VISIBLE_DEVICES"], stop_at_repeat=True)
    selection = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    return cards if selection is None else _rocm_selection(cards, selection, stop_at_repeat=False)


def _rocm_selection(cards: list[Slot], selection: str, *, stop_at_repeat: bool) -> list[Slot]:
    chosen: list[Slot] = []
    for entry in _entries(selection.upper()):
        if entry.startswith("GPU-"):
            slot = [reading for card in cards for reading in card if reading.pool.upper().startswith(entry)]
        else:
            slot = _at(cards, int(entry)) if re.fullmatch(r"\d{1,9}", entry) else []
        if not slot or (slot in chosen and stop_at_repeat):
            break
        if slot not in chosen:
            chosen.append(slot)
    return chosen


def _xpu(cards: list[Slot], environ: Environ) -> list[Slot]:
    mask = set(_entries(environ.get("ZE_AFFINITY_MASK", ""))) - {"", "default"}
    if environ.get("ZE_FLAT_DEVICE_HIERARCHY") != "COMPOSITE":  # each tile is a device of its own
        cards = [[tile] for card in cards for tile in card]
        tiles = set()
    else:
        tiles = {f"xpu:{entry}" for entry in mask}  # "0.1" is one tile of card 0
    slots = [
        [reading for reading in card if not mask or str(index) in mask or reading.source in tiles]
        for index, card in enumerate(cards)
    ]
    slots = [slot for slot in slots if slot]
    return [slot for slot in slots if not slot[0].shares_host] or slots  # torch prefers discrete cards


def _mps(cards: list[Slot], environ: Environ) -> list[Slot]:
    return cards if "0" in _entries(environ.get("MPS_VISIBLE_DEVICES", "0")) else []


def _entries(selection: str) -> list[str]:
    return [entry.strip() for entry in selection.split(",")]


def _at(slots: list[Slot], index: int) -> Slot:
    """A driver that has never answered has a single unidentified reading, which matches any index."""
    if len(slots) == 1 and all(reading.pool == reading.source for reading in slots[0]):
        return slots[0]
    return slots[index] if index < len(slots) else []


_RULES: dict[str, Callable[[list[Slot], Environ], list[Slot]]] = {
    "cuda": _cuda,
    "rocm": _rocm,
    "xpu": _xpu,
    "mps": _mps,
}
