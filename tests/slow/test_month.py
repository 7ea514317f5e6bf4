import psutil
import pytest

from tests.incidents.month import run_a_month
from tests.support import MiB


@pytest.mark.timeout(1800)
def test_a_month_of_half_a_million_samples_keeps_the_record_small_and_memory_flat(tmp_path):
    largest, resident = run_a_month(tmp_path, gap=5, held_bytes=lambda: psutil.Process().memory_info().rss)
    print(f"largest record {largest / MiB:.2f} MiB; RSS by day {[round(size / MiB, 1) for size in resident]}")
    assert largest < 10 * MiB
    assert resident[-1] - resident[1] < 2 * MiB
