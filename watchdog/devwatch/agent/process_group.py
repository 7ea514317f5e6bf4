"""Notices when this process becomes a rank, and tells `exec` which ranks of which job it guards."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from devwatch.agent.checkpoint.ranks import current_world
from devwatch.model import Emit


def hook_process_groups(attach: Callable[[], None], emit: Emit) -> None:
    """At the end of `init_process_group`, since a rank may run out of memory before its first step."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if (set_default_group := getattr(c10d, "_update_default_pg", None)) is None:
        return

    @functools.wraps(set_default_group)
    def set_and_join(*arguments: Any, **options: Any) -> None:
        set_default_group(*arguments, **options)
        with contextlib.suppress(Exception):  # a fault of ours never reaches the job
            if world := current_world():
                attach()  # a forked rank has no agent yet
                emit("rank_joined", "debug", attempt=world.attempt(), rank=world.rank, world_size=world.size)

    c10d._update_default_pg = set_and_join
