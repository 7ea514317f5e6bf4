import pytest

from devwatch import limits
from devwatch.errors import UserError
from devwatch.model import Reading


def usable(source, environ, free=600, **options):
    reading = Reading(source, "pool", 1000, free)
    return limits.usable(
        reading, limits.fraction_for(reading.kind, limits.read_fractions(environ)), **options
    )


@pytest.mark.parametrize(
    ("source", "environ", "expected"),
    [
        ("host", {}, 600),
        ("cgroup", {"CPU_MEMORY_FRACTION": " 0.75 "}, 350),
        ("host", {"CPU_MEMORY_FRACTION": "0.25"}, 0),
        ("host", {"CPU_MEMORY_FRACTION": "", "CUDA_MEMORY_FRACTION": "0.5"}, 600),
        ("shm", {"CPU_MEMORY_FRACTION": "0.5"}, 600),
        ("cuda:1", {"CUDA_MEMORY_FRACTION": "0.5"}, 100),
        ("rocm:0", {"CUDA_MEMORY_FRACTION": "0.5"}, 100),
        ("rocm:0", {"CUDA_MEMORY_FRACTION": "0.5", "ROCM_MEMORY_FRACTION": "0.75"}, 350),
        ("mps:0", {"MPS_MEMORY_FRACTION": "1"}, 600),
        ("xpu:0", {}, 500),
        ("xpu:0", {"XPU_MEMORY_FRACTION": "0.5"}, 50),
    ],
)
def test_usable(source, environ, expected):
    assert usable(source, environ) == expected


def test_in_a_job_an_intel_limit_counts_what_the_job_has_reserved():
    assert usable("xpu:0", {"XPU_MEMORY_FRACTION": "0.5"}, reserved=100) == 350


def test_unknown_stays_unknown():
    assert usable("host", {}, free=None) is None


@pytest.mark.parametrize("value", ["abc", "0", "-0.5", "80", "80%", "0,8", "nan", "inf"])
def test_a_bad_fraction_is_refused_by_name(value):
    with pytest.raises(UserError, match="XPU_MEMORY_FRACTION"):
        limits.read_fractions({"XPU_MEMORY_FRACTION": value})
