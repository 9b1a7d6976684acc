"""The structs of libdcmi. Unused members are declared as padding, since the library writes to them too."""

import ctypes
from ctypes import c_char, c_int, c_ubyte, c_uint, c_ulong, c_ulonglong


class ChipInfo(ctypes.Structure):
    """A chip's model and its number of cores."""

    _fields_ = (
        ("type", c_char * 32),
        ("name", c_char * 32),
        ("version", c_char * 32),
        ("cores", c_uint),
        ("added_in_v2", c_char * 32),
    )


class Hbm(ctypes.Structure):
    """The size and use of a chip's high-bandwidth memory."""

    _fields_ = (("total_mib", c_ulonglong), ("mhz", c_uint), ("used_mib", c_ulonglong), ("rest", c_char * 8))


class Ddr(ctypes.Structure):
    """The size of a chip's DDR memory, and how much of it is available."""

    _fields_ = (("total_mib", c_ulonglong), ("available_mib", c_ulonglong), ("rest", c_char * 96))


class Pcie(ctypes.Structure):
    """A chip's PCI ids and its address: domain, bus, device and function."""

    _fields_ = (("ids", c_uint * 4), ("address", c_uint * 4), ("rest", c_char * 32))


class Address(ctypes.Structure):
    """An IPv4 or IPv6 address."""

    _fields_ = (("octets", c_ubyte * 16), ("is_ipv6", c_uint))

    def text(self) -> str | None:
        """Returns the address in its usual notation, or None if it is unset."""
        import ipaddress

        octets = bytes(self.octets if self.is_ipv6 else self.octets[:4])
        return str(ipaddress.ip_address(octets)) if any(octets) else None


class NetworkDevices(ctypes.Structure):
    """The names of a chip's network devices."""

    _fields_ = (("count", c_int), ("names", c_char * 16 * 8))


class ProcessMemory(ctypes.Structure):
    """One process on a chip, and the memory that it holds."""

    _fields_ = (("pid", c_int), ("used_bytes", c_ulong))
