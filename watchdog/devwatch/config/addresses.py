"""Network addresses in the config. Each has `parse`, which raises ValueError, and `to_toml`."""

import re
from typing import Self

HIDDEN = "..."
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{0,30}://"


class ListenAddress(str):
    """host:port. A port alone is on loopback."""

    __slots__ = ()

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(r"(?:([\w.-]{1,253}|\[[\w:.%]{2,64}\])?:)?([0-9]{1,5})", str(value).strip())
        if not match or not 0 < int(match[2]) < 1 << 16:
            raise ValueError(f'cannot read {value!r:.60}; write it like "127.0.0.1:9847"')
        return cls(f"{match[1] or '127.0.0.1'}:{match[2]}")

    @property
    def host(self) -> str:
        return self.rpartition(":")[0].strip("[]")

    @property
    def port(self) -> int:
        return int(self.rpartition(":")[2])

    def to_toml(self) -> str:
        return str(self)


class SecretUrl:
    """A URL with a token in it. Printed or written back, it shows only its scheme."""

    def __init__(self, url: str) -> None:
        self._url = url

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(rf"{_SCHEME}[^\x00-\x1f]{{0,4096}}", value.strip()):
            raise ValueError("expected one apprise URL in quotes, which begins with a scheme such as ntfy://")
        return cls(value.strip())

    def reveal(self) -> str:
        return self._url

    def to_toml(self) -> str:
        return f"{self._url.partition('://')[0]}://{HIDDEN}"

    __repr__ = to_toml

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretUrl) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)


def hide_urls(message: str) -> str:
    """Hides the URLs in an error message, which may quote a secret URL from the config."""
    return re.sub(rf"({_SCHEME})[^\s'\"]+", rf"\1{HIDDEN}", message)
