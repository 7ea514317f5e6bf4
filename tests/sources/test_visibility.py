import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwatch.model import Reading
from devwatch.sources.gpu.backends import unidentified
from devwatch.sources.gpu.visibility import VARIABLES, match, visible

CUDA = [Reading(f"cuda:{n}", f"GPU-{uuid}", name="H100") for n, uuid in enumerate(["aa1", "aa2", "bb3"])]
MIG = [CUDA[0], Reading("cuda:1.0", "MIG-c1"), Reading("cuda:1.1", "MIG-c2")]
MIXED = [CUDA[0], Reading("cuda:1", "GPU-dd", name="T400")]
ROCM = [Reading(f"rocm:{n}", pool) for n, pool in enumerate(["GPU-0a", "GPU-0b", "GPU-0c/0", "GPU-0c/1"])]
XPU = [Reading(f"xpu:{card}.{tile}", f"u{card}/{tile}") for card in (0, 1) for tile in (0, 1)]
LAPTOP = [Reading("xpu:0", "u0", shares_host=True), Reading("xpu:1", "u1")]
MPS = [Reading("mps:0", "apple-gpu")]


def numbers(readings, **environ):
    return " ".join(reading.source.partition(":")[2] for reading in visible(readings, environ))


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("2,1", "2 1"),
        ("0,2,-1,1", "0 2"),
        ("0,7,1", "0"),
        (" 1, 2", "1 2"),
        ("1gpu,2", "1 2"),
        ("", ""),
        ("0,0", ""),
        ("NoDevFiles", ""),
        ("GPU-bb,GPU-aa1", "2 0"),
        ("GPU-aa", ""),
    ],
)
def test_cuda(selection, expected):
    assert numbers(CUDA, CUDA_VISIBLE_DEVICES=selection) == expected


@pytest.mark.parametrize(
    ("selection", "expected"),
    [("MIG-c2", "1.1"), ("1", "1.0 1.1"), ("MIG-GPU-x/1/0", "1.0 1.1"), ("MIG-z", "")],
)
def test_mig(selection, expected):
    assert numbers(MIG, CUDA_VISIBLE_DEVICES=selection) == expected


def test_among_unequal_cards_only_pci_order_says_which_a_number_means():
    assert numbers(MIXED, CUDA_VISIBLE_DEVICES="1") == "0 1"
    assert numbers(MIXED, CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "1"
    assert match({"kind": "cuda", "index": 0}, MIXED, {}) is None


@pytest.mark.parametrize(("selection", "expected"), [("5", "0"), ("4,5", "0"), ("GPU-aa", "0"), ("", "")])
def test_a_driver_that_never_answered_concerns_any_job_that_may_use_it(selection, expected):
    assert numbers([unidentified("cuda", 0, "hung")], CUDA_VISIBLE_DEVICES=selection) == expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, "0 1 2 3"),
        ({"ROCR_VISIBLE_DEVICES": "3,1", "HIP_VISIBLE_DEVICES": "1"}, "1"),
        ({"ROCR_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "0"}, "3"),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, "2"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0B,0"}, "1 0"),
        ({"ROCR_VISIBLE_DEVICES": "1,1,0"}, "1"),
        ({"HIP_VISIBLE_DEVICES": "1,1,0"}, "1 0"),
        ({"ROCR_VISIBLE_DEVICES": ""}, ""),
    ],
)
def test_rocm(environ, expected):
    assert numbers(ROCM, **environ) == expected


@pytest.mark.parametrize(
    ("mask", "hierarchy", "expected"),
    [
        ("", "FLAT", "0.0 0.1 1.0 1.1"),
        ("2,1", "FLAT", "0.1 1.0"),
        ("1", "COMPOSITE", "1.0 1.1"),
        ("0.1,1.0", "COMPOSITE", "0.1 1.0"),
    ],
)
def test_xpu(mask, hierarchy, expected):
    assert numbers(XPU, ZE_AFFINITY_MASK=mask, ZE_FLAT_DEVICE_HIERARCHY=hierarchy) == expected


def test_an_integrated_intel_gpu_is_used_only_with_no_discrete_one_in_sight():
    assert (numbers(LAPTOP), numbers(LAPTOP, ZE_AFFINITY_MASK="0")) == ("1", "0")


def test_mps():
    assert (numbers(MPS), numbers(MPS, MPS_VISIBLE_DEVICES="")) == ("0", "")


def test_a_figure_is_matched_by_uuid_then_by_its_own_environment_then_by_the_jobs():
    job = {"CUDA_VISIBLE_DEVICES": "2,1"}
    figure = {"kind": "cuda", "index": 0, "uuid": None}
    assert match(figure, CUDA, job) is CUDA[2]
    assert match(figure | {"environ": {"CUDA_VISIBLE_DEVICES": "1"}}, CUDA, job) is CUDA[1]
    assert match(figure | {"uuid": "aa1"}, CUDA, job) is CUDA[0]
    assert match(figure | {"index": 2}, CUDA, job) is None


def test_partitions_share_an_id_so_they_are_matched_by_order():
    assert match({"kind": "rocm", "index": 1, "uuid": "0c"}, ROCM, {"HIP_VISIBLE_DEVICES": "2,3"}) is ROCM[3]


@given(
    st.dictionaries(st.sampled_from(VARIABLES), st.text("0123,.-+ GPUMIabc²٣", max_size=12)),
    st.dictionaries(
        st.sampled_from(["kind", "index", "uuid", "environ"]),
        st.sampled_from(["cuda", "rocm", "xpu", None, -1, 0, 1, 1.5, [], {"CUDA_VISIBLE_DEVICES": 3}]),
    ),
)
def test_any_input_selects_only_devices_and_each_once(environ, figure):
    devices = [*MIG, *ROCM, *XPU, *MPS]
    seen = visible([Reading("host", "host"), *devices], environ)
    assert len(set(seen)) == len(seen)
    assert set(seen) <= set(devices)
    assert match(figure, devices, environ) in [None, *devices]
