"""Jobs that die in one call. In each, the line to blame ends in MARK, and others come before and after it.

A line is known only if a stack is read during the call. With huge pages a job can fill 5 GiB a second, so the calls
that only write or copy take 2 GiB: that outlasts the gap between two samples, and the stop after it.
"""

import re
import textwrap
from typing import NamedTuple

MARK = "# too large"


class Job(NamedTuple):
    limit_mib: int
    script: str
    prepare: str = ""  # writes the job's input
    is_one_allocation: bool = False

    @property
    def text(self):
        """It lingers, so that a sample sees its peak."""
        return textwrap.dedent(self.script).lstrip() + "import time; time.sleep(1.5)\n"

    @property
    def line(self):
        return self.text[: self.text.index(MARK)].count("\n") + 1


JOBS = {
    "numpy.ones": Job(
        150,
        """
        import numpy as np
        weights = np.ones(4_000_000)
        grid = np.ones((16000, 16000))  # too large
        print("finished", grid[0, 0])
        """,
        is_one_allocation=True,
    ),
    "numpy broadcast": Job(
        150,
        """
        import numpy as np
        def differences(points):
            return points[:, None] - points[None, :]  # too large
        for count in (10, 100, 4000):
            table = differences(np.ones((count, 16)))
        print("finished", table.shape)
        """,
        is_one_allocation=True,
    ),
    "pandas.merge": Job(
        200,
        """
        import pandas as pd
        orders = pd.DataFrame({"shop": [1] * 8000, "order": range(8000)})
        prices = pd.DataFrame({"shop": [1] * 8000, "price": range(8000)})
        both = orders.merge(prices, on="shop")  # too large
        print("finished", len(both))
        """,
    ),
    "pandas.read_csv": Job(
        200,
        """
        import pandas as pd
        table = pd.read_csv("input", header=None)  # too large
        print("finished", len(table))
        """,
        "open('input', 'w').write(('1,' * 19 + '1\\n') * 2_000_000)",
    ),
    "polars.join": Job(
        200,
        """
        import polars as pl
        left, right = pl.DataFrame({"a": range(12000)}), pl.DataFrame({"b": range(12000)})
        pairs = left.join(right, how="cross")  # too large
        print("finished", pairs.height)
        """,
    ),
    "json.loads": Job(
        150,
        """
        import json
        text = open("input").read()
        rows = json.loads(text)  # too large
        print("finished", len(rows))
        """,
        """open('input', 'w').write('[' + '{"id":1.5},' * 2_000_000 + '0]')""",
    ),
    "pickle.load": Job(
        150,
        """
        import pickle
        with open("input", "rb") as file:
            blob = pickle.load(file)  # too large
        print("finished", len(blob))
        """,
        "import pickle; pickle.dump(bytes(2 << 30), open('input', 'wb'))",
        is_one_allocation=True,
    ),
    "torch.load": Job(
        350,
        """
        import torch
        model = torch.nn.Linear(4, 4)
        state = torch.load("input")  # too large
        print("finished", len(state))
        """,
        "import torch; torch.save({str(n): torch.zeros(5 << 20) for n in range(100)}, 'input')",
    ),
    "list of combinations": Job(
        150,
        """
        import itertools
        def main():
            names = list(range(330))
            triples = list(itertools.combinations(names, 3))  # too large
            print("finished", len(triples))
        main()
        """,
    ),
    "on a thread": Job(
        150,
        """
        from concurrent.futures import ThreadPoolExecutor
        def pad(size):
            return b"x" * size  # too large
        with ThreadPoolExecutor(2) as pool:
            padded = list(pool.map(pad, [10, 2 << 30]))
        print("finished", len(padded))
        """,
        is_one_allocation=True,
    ),
}


def blamed_line(output):
    """The number in a verdict's `line` row."""
    return int(match[1]) if (match := re.search(r"(?m)^  line +\S*job\.py:(\d+) ", output)) else None


def advised_mib(output):
    """The size in a verdict's `size` row, unless it is only a lower bound."""
    return int(match[1]) if (match := re.search(r"(?m)^  size +`\D*(\d+)M", output)) else None
