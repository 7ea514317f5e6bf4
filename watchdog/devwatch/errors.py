"""The one exception that reaches users as a message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """Something that the user can fix. The text says what and how."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes any complaint from inside with where it arose."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{place}: {error}") from None
