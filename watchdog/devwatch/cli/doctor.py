"""`devwatch doctor`"""

import argparse
import json
import os
import sys

from devwatch.doctor import interpreter, wording
from devwatch.doctor.examination import examine


def main(arguments: argparse.Namespace) -> int:
    python = interpreter.ask(sys.executable if arguments.python is None else arguments.python)
    report = examine(python, os.environ)
    print(json.dumps(report) if arguments.json else wording.render(report))
    return 1 if "error" in python else 0
