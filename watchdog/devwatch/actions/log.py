"""`log`: only the event."""

from devwatch.actions.situation import Situation
from devwatch.config.schema import Log
from devwatch.model import Result


async def log(_action: Log, _situation: Situation) -> Result:
    return Result("done")
