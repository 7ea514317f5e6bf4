"""`log`: only the event."""

from devwatch.actions.context import ActionContext
from devwatch.config.schema import Log
from devwatch.model import Result


async def log(_action: Log, _context: ActionContext) -> Result:
    return Result("done")
