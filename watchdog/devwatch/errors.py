"""Errors as users see them: a message instead of a traceback."""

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


def describe(error: BaseException) -> str:
    """An error as text that fits in a message. A loader worker's has its real cause in the last line."""
    text = f"{type(error).__name__}: {error}"
    return text if len(text) <= 1000 else f"{text[:600]}\n...\n{text[-395:]}"
