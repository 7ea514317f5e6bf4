"""The few calls of Level Zero's Sysman API (zes_api.h) that are needed to read memory. None opens a context."""

import ctypes
from ctypes import POINTER, Structure, byref, c_bool, c_char, c_int32, c_ubyte, c_uint32, c_uint64, c_void_p
from typing import Any

from devwatch.sources.gpu.backends import LEVEL_ZERO, DriverError

INTEGRATED = 1  # in a device's flags
ON_DEVICE = 1  # a memory module's location
_PROBLEMS = {
    0x70000001: "the device is lost; look in dmesg, then reset it or reboot",
    0x70010000: "permission denied; add this user to the group that owns /dev/dri/renderD*",
    0x78000001: "no GPU driver was found; install Intel's compute runtime, and check access to /dev/dri",
}
_HEADER: list[tuple[str, Any]] = [("stype", c_int32), ("next", c_void_p)]


class _CoreProperties(Structure):  # ze_device_properties_t
    _fields_ = (
        *_HEADER,
        ("_type_and_ids", c_uint32 * 3),
        ("flags", c_uint32),
        ("_limits_and_clocks", c_uint64 * 8),
        ("uuid", c_ubyte * 16),
        ("name", c_char * 256),
    )


class _DeviceProperties(Structure):  # zes_device_properties_t
    _fields_ = (
        *_HEADER,
        ("core", _CoreProperties),
        ("_subdevices", c_uint32),
        ("_serial_board_and_brand", c_char * 64 * 3),
        ("model", c_char * 64),
        ("_vendor_and_driver", c_char * 64 * 2),
    )


class _ExtendedProperties(Structure):  # zes_device_ext_properties_t
    _fields_ = (*_HEADER, ("uuid", c_ubyte * 16), ("_type", c_int32), ("flags", c_uint32))


class _PciProperties(Structure):  # zes_pci_properties_t
    _fields_ = (*_HEADER, ("address", c_uint32 * 4), ("_speed", c_uint64 * 2), ("_counters", c_bool * 3))


class MemoryProperties(Structure):  # zes_mem_properties_t
    _fields_ = (
        *_HEADER,
        ("_type", c_int32),
        ("on_tile", c_bool),
        ("tile", c_uint32),
        ("location", c_int32),
        ("_physical_size", c_uint64),
        ("_bus", c_int32 * 2),
    )


class MemoryState(Structure):  # zes_mem_state_t
    _fields_ = (*_HEADER, ("_health", c_int32), ("free", c_uint64), ("size", c_uint64))


class Sysman:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(LEVEL_ZERO)
        except OSError as error:
            raise DriverError(f"{error}; install Level Zero's loader") from None
        self._call("zesInit", 0)

    def devices(self) -> list[c_void_p]:
        drivers = self._handles("zesDriverGet")
        return [device for driver in drivers for device in self._handles("zesDeviceGet", driver)]

    def identity(self, device: c_void_p) -> tuple[bytes, str, int]:
        """The device's UUID, model and flags. Older drivers fill in only the core properties."""
        extended = _ExtendedProperties(stype=0x2D)
        properties = _DeviceProperties(stype=0x1, next=ctypes.addressof(extended))
        self._call("zesDeviceGetProperties", device, byref(properties))
        core = properties.core
        uuid = bytes(extended.uuid if any(extended.uuid) else core.uuid)
        return uuid, (core.name or properties.model).decode(errors="replace"), extended.flags | core.flags

    def pci_address(self, device: c_void_p) -> str:
        properties = _PciProperties(stype=0x2)
        self._call("zesDevicePciGetProperties", device, byref(properties))
        return "{:04x}:{:02x}:{:02x}.{:x}".format(*properties.address)

    def memory_modules(self, device: c_void_p) -> list[tuple[MemoryProperties, MemoryState]]:
        modules = []
        for module in self._handles("zesDeviceEnumMemoryModules", device):
            properties, state = MemoryProperties(stype=0xB), MemoryState(stype=0x1E)
            self._call("zesMemoryGetProperties", module, byref(properties))
            self._call("zesMemoryGetState", module, byref(state))
            modules.append((properties, state))
        return modules

    def _handles(self, function: str, *owner: c_void_p) -> list[c_void_p]:
        count = c_uint32(0)
        self._call(function, *owner, byref(count), POINTER(c_void_p)())
        handles = (c_void_p * count.value)()
        self._call(function, *owner, byref(count), handles)
        return [c_void_p(handle) for handle in handles[: count.value]]

    def _call(self, function: str, *arguments: object) -> None:
        if not hasattr(self._library, function):
            raise DriverError(f"{LEVEL_ZERO} has no {function}; install a newer Level Zero loader")
        if result := getattr(self._library, function)(*arguments):
            problem = _PROBLEMS.get(result, f"error {result:#x}; check `xpu-smi discovery`")
            raise DriverError(f"Level Zero's {function}: {problem}")
