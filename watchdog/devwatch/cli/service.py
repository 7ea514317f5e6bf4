"""devwatch service show|install"""

import sys
from argparse import Namespace
from pathlib import Path

from devwatch.config.writing import write_commented_defaults
from devwatch.errors import UserError
from devwatch.text import printable

_UNIT = Path(__file__).with_name("devwatch.service")
_PROGRAM_IN_UNIT = "/usr/local/bin/devwatch"


def main(arguments: Namespace) -> int:
    # -I: nothing in root's environment or working directory may add to what the service imports.
    python = sys.executable.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    unit = _UNIT.read_text(encoding="utf-8").replace(_PROGRAM_IN_UNIT, f'"{python}" -I -m devwatch')
    if arguments.verb == "show":
        print(unit, end="")
        return 0
    root = Path(arguments.root)
    unit_file, config_file = root / "etc/systemd/system/devwatch.service", root / "etc/devwatch/watch.toml"
    try:
        unit_file.parent.mkdir(parents=True, exist_ok=True)
        unit_file.write_text(unit, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {unit_file}: {error.strerror}; run this with sudo") from None
    print(printable(f"wrote {unit_file}"))
    print(printable(f"{'wrote' if write_commented_defaults(config_file) else 'kept'} {config_file}"))
    print("next: systemctl daemon-reload && systemctl enable --now devwatch")
    return 0
