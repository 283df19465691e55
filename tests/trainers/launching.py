"""Starts trainers, on the CPU unless asked, with ranks that meet on loopback."""

import contextlib
import re
import sys
from pathlib import Path

import psutil
import torch

from tests.harness.processes import ROOT, Process

EXAMPLES = ROOT / "examples"
ON_LOOPBACK = Path(__file__).with_name("on_loopback.py")
TORCHRUN = (ON_LOOPBACK, "-m", "torch.distributed.run", "--nproc-per-node=2")


class Trainer(Process):
    def __init__(self, arguments, log_path, on_gpu=False, **variables):
        if not on_gpu:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        super().__init__(
            [sys.executable, "-u", *arguments],
            log_path,
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            NCCL_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            **variables,
        )

    def finish(self):
        assert self.popen.wait() == 0, self.log
        return self

    def kill(self):
        """torchrun's ranks are in process groups of their own."""
        for rank in self.children() if self.popen.poll() is None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.kill()
        super().kill()

    @property
    def losses(self):
        found = re.findall(r"epoch (\d+) step (\d+): loss (\S+)", self.log)
        return {(int(epoch), int(step)): float(loss) for epoch, step, loss in found}


def loss_fell(losses):
    values = list(losses.values())
    return max(values[-3:]) < values[0] / 2


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
