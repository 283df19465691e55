"""Trainers to watch, and data whose names try to be more than text."""

import contextlib
import threading

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from batchwell import Loader
from tests.harness.image_sets import image_entry, png, write_files
from tests.harness.processes import wait_until

MARKUP = "<img src=x onerror=document.title=1>[bold]"
CODES = '\x1b[2J\n2000-01-01 00:00:00 INFO forged "x'


@contextlib.contextmanager
def training(target, pipeline="toy", batch_size=4, step=0.0, **settings):
    """Runs a training loop, whose step takes `step` seconds, on a thread."""
    stop, loader = threading.Event(), Loader(target, pipeline, batch_size, **settings)

    def train():
        with loader:
            for _ in loader.forever():
                if stop.wait(step):
                    break

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield loader
    finally:
        stop.set()
        thread.join()


def await_verdict(gateway, bound, saying=""):
    def status():
        now = gateway.status()
        print(now["verdict"])  # shown if the test fails
        return now["verdict"]["bound"] == bound and saying in now["verdict"]["text"] and now

    return wait_until(status, f"the verdict {bound!r}")


def verdicts_until(gateway, condition):
    """Each bound that was given meanwhile, with its last text."""
    seen = {}

    def look():
        verdict = gateway.status()["verdict"]
        seen[verdict["bound"]] = verdict["text"]
        return condition()

    wait_until(look)
    return seen


def series(gateway, name):
    """Label values -> value."""
    families = text_string_to_metric_families(gateway.get("/metrics").text)
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"batchwell_{name}"
    }


def awkward_photos(folder):
    files = {f"{MARKUP}{number}.png": png(number) for number in range(3)}
    files |= {f"{MARKUP}{number}.txt": "<script>caption</script> 猫" for number in range(3)}
    files |= {"caf\udce9.png": png(3), f"{CODES}.png": png(4)[:200]}
    return image_entry("folder", str(write_files(folder, files)), {"size": 64})


def own_samples():
    """(image, label) pairs, as from torchvision."""
    return [(np.linspace(-2, 2, 3 * 256, dtype="f4").reshape(3, 16, 16), row) for row in range(12)]


OWN_ENTRY = {"source": {"type": "python", "factory": f"{__name__}:own_samples"}}
