"""Memory that processes share through a file descriptor."""

import os
import sys
import tempfile
from typing import IO


def memory_file(label: str = "batchwell") -> IO[bytes]:
    """It has no name, so nothing is left behind, even by kill -9, and /dev/shm is not needed."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create(label), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
