"""A source and a recipe with no files, whose samples can be made slow, large or fatal."""

import ctypes
import os
import signal
import time
from pathlib import Path

import numpy as np
import yaml

from batchwell import BadSample
from batchwell.wire.batch import Normalization, Tensor
from batchwell_service.base.hashing import fingerprint
from batchwell_service.base.options import Options, overridable
from batchwell_service.data.index import Scan
from batchwell_service.data.selection import Selection
from batchwell_service.recipes import Recipe, RecipeOptions
from batchwell_service.sources import Source


class CountOptions(Options):
    count: int = 50


class Count(Source):
    options_type = CountOptions

    @classmethod
    def scan(cls, options, previous):
        return previous or Scan(fingerprint(options.count))

    def __len__(self):
        return self.options.count

    def name(self, item):
        return f"toy-{item}"


class ToyOptions(RecipeOptions):
    groups: int = 0
    size: int = overridable(64)  # bytes of noise a sample
    sleep: float = overridable(0)
    read_sleep: float = overridable(0)  # as if its storage were slow
    faults: dict[str, str] = overridable({})  # row -> what goes wrong
    # A sample whose fault is "gate" notes its process in <gate>.entered, then waits for <gate>.
    gate: str = overridable("")


class Toy(Recipe):
    options_type = ToyOptions

    def __init__(self, options, source):
        self.options, self.source, rows = options, source, np.arange(len(source))
        self.selection = Selection(
            rows, rows * rows % 7 % options.groups if options.groups else None
        )

    def make(self, row, rng):
        time.sleep(self.options.sleep * float(os.environ.get("TOY_SLOWNESS", 1)))  # of one machine
        if self.options.read_sleep:
            with self.source.item_reader.stages["read"]:
                time.sleep(self.options.read_sleep)
        if fault := self.options.faults.get(str(row)):
            self._misbehave(fault, rng.bit_generator.state["state"]["state"])
        words = rng.bit_generator.random_raw(-(-self.options.size // 8))
        return {"noise": words.view(np.uint8), "image": np.full((3, 2, 2), row % 256, np.uint8)}

    def collate(self, samples, rows, valid):
        normalization = Normalization((0.5, 0.4, 0.3), (0.5, 0.25, 1))
        return {
            "noise": Tensor([sample["noise"] for sample in samples]),
            "image": Tensor([sample["image"] for sample in samples], "lz4", normalization),
            "name": [f"toy-{row}" for row in rows],
            "index": rows,
            "valid": valid,
        }

    def _misbehave(self, fault, sample):
        gate = Path(self.options.gate)
        if fault == "bad":
            raise BadSample("it is broken on purpose")
        if fault == "raise":
            raise KeyError("a bug in the recipe")
        if fault == "crash":
            ctypes.string_at(0)
        if fault == "slow":
            time.sleep(1)
        if fault == "hang":
            time.sleep(3600)
        if fault == "kill_supervisor":
            os.kill(os.getppid(), signal.SIGKILL)
        if fault == "io" and not gate.is_file():
            raise OSError("the disk is away")
        if fault == "io_here" and os.environ.get("TOY_HAS_NO_DISK"):
            raise OSError("this machine's disk is away")
        if fault in ("gate", "gate_holding_gil"):
            with open(f"{gate}.entered", "a") as entered:
                entered.write(f"{os.getpid()} {sample}\n")
            while not gate.exists() and not os.environ.get("TOY_PASSES_GATES"):
                # PyDLL keeps the interpreter's lock, as a careless C extension does.
                time.sleep(0.01) if fault == "gate" else ctypes.PyDLL(None).sleep(3)


def toy_entry(count=50, sample_timeout=60, **options):
    return {
        "source": {"type": f"{__name__}:Count", "count": count},
        "recipe": {"type": f"{__name__}:Toy", **options},
        "sample_timeout": sample_timeout,
    }


def write_pipelines(folder, /, **entries):
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, "pipelines.yaml")
    path.write_text(yaml.safe_dump({"pipelines": entries}, sort_keys=False))
    return path


class Gate:
    """Holds a worker inside one row's sample until the test opens it."""

    def __init__(self, path):
        self.path = path

    def at(self, row, fault="gate"):
        return {"faults": {str(row): fault}, "gate": str(self.path)}

    @property
    def entered(self):
        """The processes that have reached it."""
        return self._log()[0::2]

    @property
    def attempts(self):
        """How often the first sample that reached it was begun. Later epochs' don't count."""
        return self._log()[1::2].count(self._log()[1])

    def _log(self):
        log = self.path.with_suffix(".entered")
        return list(map(int, log.read_text().split())) if log.exists() else []

    def open(self):
        self.path.touch()
