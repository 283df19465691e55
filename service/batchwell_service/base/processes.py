"""Batchwell's child processes: their environment, and their end with their parent."""

import ctypes
import os
import signal
import sys
import threading
import time

_PR_SET_PDEATHSIG = 1
# glibc would hand every freed frame back to the kernel, and fault its pages in again.
MMAP_THRESHOLD, TRIM_THRESHOLD = 32 << 20, 128 << 20
MALLOC_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(MMAP_THRESHOLD),
    "MALLOC_TRIM_THRESHOLD_": str(TRIM_THRESHOLD),
}
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def worker_environment() -> dict[str, str]:
    return {
        **MALLOC_VARIABLES,
        **os.environ,
        "PYTHONHASHSEED": "0",  # or the order of a set would differ between processes
        **dict.fromkeys(_THREAD_VARIABLES, "1"),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path),
    }


def die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if sys.platform == "linux":  # works even while a sample holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=watch, daemon=True).start()
