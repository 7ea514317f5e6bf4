from devwatch.sources.gpu import drm
from tests.stand_ins import sysfs
from tests.support import MiB

ADDRESS = "0000:03:00.0"


def test_a_client_counts_once_however_many_descriptors_lead_to_it(tmp_path):
    for pid, descriptor, client in [(10, 4, 1), (10, 5, 1), (11, 4, 1), (10, 6, 2), (12, 4, 3)]:
        sysfs.drm_client(tmp_path, pid, descriptor, client, ADDRESS, {"resident-vram": "1 MiB"})
    sysfs.drm_client(tmp_path, 13, 4, 1, "0000:04:00.0", {"resident-vram": "9 MiB"})
    assert drm.Clients(tmp_path).memory(ADDRESS, "vram") == {10: 2 * MiB, 12: MiB}


def test_amdgpus_two_names_for_one_figure_are_not_added(tmp_path):
    sysfs.drm_client(tmp_path, 10, 4, 1, ADDRESS, {"memory-vram": "1024 KiB", "resident-vram": "1 MiB"})
    sysfs.drm_client(tmp_path, 11, 4, 2, ADDRESS, {"memory-vram": "2048 KiB"})
    assert drm.Clients(tmp_path).memory(ADDRESS, "vram") == {10: MiB, 11: 2 * MiB}


def test_a_kernel_that_gives_no_sizes_is_unknown(tmp_path):
    sysfs.drm_client(tmp_path, 10, 4, 1, ADDRESS, {"engine-render": "5 ns"})
    assert drm.Clients(tmp_path).memory(ADDRESS, "local0") is None


def test_a_client_that_has_exited_is_dropped_between_scans(tmp_path):
    sysfs.drm_client(tmp_path, 10, 4, 1, ADDRESS, {"resident-vram": "1 MiB"})
    clients = drm.Clients(tmp_path)
    assert clients.memory(ADDRESS, "vram") == {10: MiB}
    (tmp_path / "proc/10/fdinfo/4").unlink()
    assert clients.memory(ADDRESS, "vram") == {}
