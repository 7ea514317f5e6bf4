"""`signal`: any signal, to the job's main process, its ranks or its whole tree."""

import psutil

from devwatch.config.schema import Signal
from devwatch.processes.process import survives
from devwatch.processes.program import Program


async def targets_of(action: Signal, program: Program) -> list[psutil.Process]:
    if action.to == "main":
        return [program.tree.root]
    await program.tree.rescan()
    return program.ranks() if action.to == "ranks" else list(program.tree.members.values())


def unhandled_warning(action: Signal, targets: list[psutil.Process]) -> str | None:
    if action.ends_job or all(survives(target, action.signal.number) is not False for target in targets):
        return None
    return f"the job has no handler for {action.signal}, which therefore ends it"
