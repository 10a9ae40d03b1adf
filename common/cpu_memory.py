"""Packed rows differ in length, so glibc can seldom reuse the blocks of the last step, and a process would grow."""

import ctypes
import platform


def give_back() -> None:
    """Return freed memory to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
