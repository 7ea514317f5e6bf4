"""Small /proc and /sys trees, as the kernel's GPU drivers lay them out."""

from tests.support import GiB


def put(folder, **files):
    """Each file appears whole, since devwatch may be reading."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / "next").write_text(f"{content}\n")
        (folder / "next").replace(folder / name)
    return folder


def host(root, total=64 * GiB, free=40 * GiB):
    put(root / "proc", meminfo=f"MemTotal: {total >> 10} kB\nMemAvailable: {free >> 10} kB")


def card(root, number=0, driver="amdgpu", address="0000:09:00.0", **files):
    """Returns the device's folder, which its card and its render node both lead to."""
    device = put(root / "sys/devices" / address, uevent=f"DRIVER={driver}\nPCI_SLOT_NAME={address}", **files)
    for name in (f"card{number}", f"renderD{128 + number}"):
        (put(root / "sys/class/drm" / name) / "device").symlink_to(device)
    return device


def amd_memory(vram, used=0, gtt=32 * GiB, gtt_used=0):
    return {
        "mem_info_vram_total": vram,
        "mem_info_vram_used": used,
        "mem_info_gtt_total": gtt,
        "mem_info_gtt_used": gtt_used,
    }


def kfd_node(root, number, size, minor=128, location=0x0900, unique_id=0, simd_count=80):
    """Its gpu_id is 1000 + `number`."""
    properties = (
        f"simd_count {simd_count}\nlocation_id {location}\ndomain 0\n"
        f"drm_render_minor {minor}\nunique_id {unique_id}"
    )
    node = put(
        root / f"sys/class/kfd/kfd/topology/nodes/{number}", properties=properties, gpu_id=1000 + number
    )
    put(node / "mem_banks/0", properties=f"heap_type {int(simd_count > 0)}\nsize_in_bytes {size}")
    return node


def kfd_process(root, pid, bytes_by_node):
    files = {f"vram_{1000 + node}": size for node, size in bytes_by_node.items()}
    put(root / f"sys/class/kfd/kfd/proc/{pid}", **files)


def drm_client(root, pid, descriptor, client, address, memory):
    lines = [
        f"drm-client-id:\t{client}",
        f"drm-pdev:\t{address}",
        *(f"drm-{k}:\t{v}" for k, v in memory.items()),
    ]
    put(root / f"proc/{pid}/fdinfo", **{str(descriptor): "\n".join(["pos:\t0", *lines])})
    (put(root / f"proc/{pid}/fd") / str(descriptor)).symlink_to("/dev/dri/renderD128")
