"""How much of a GPU's speed a trainer keeps, against steps on a batch that is on it already."""

import argparse
import collections
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from batchwell.torch import DataLoader
from batchwell_service.tuning import usable_cores
from benchmarks.measure import coco_folder, fresh_seed
from benchmarks.workloads import write_workload
from tests.harness.processes import Fleet

_BATCH_SIZE, _WARM_UP_STEPS = 128, 20
_RESIDENT = "no loader: one batch, kept on the GPU"

Step = Callable[[torch.Tensor], None]


def resnet_step() -> Step:
    import torchvision

    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    labels = torch.arange(_BATCH_SIZE, device="cuda")

    def step(images: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.cuda().contiguous(memory_format=torch.channels_last))
            torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def samples_a_second(step: Step, batches: Iterator[torch.Tensor], steps: int) -> float:
    for count in (_WARM_UP_STEPS, steps):
        started = time.perf_counter()
        for images in itertools.islice(batches, count):
            step(images)
        torch.cuda.synchronize()
    return steps * _BATCH_SIZE / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=max(1, usable_cores() - 4))
    arguments, rates = parser.parse_args(), collections.defaultdict(list)
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a CUDA device, and a torch that was built for it")
    step, resident = resnet_step(), torch.randn(_BATCH_SIZE, 3, 256, 256, device="cuda")
    with tempfile.TemporaryDirectory() as name, Fleet(Path(name)) as fleet:
        file = write_workload(Path(name), coco_folder(Path(name)), "photos")
        gateway = fleet.gateway(file, workers=arguments.workers)
        loaders = {
            'gRPC, `device="cuda"`': (gateway.grpc, {"device": "cuda"}),
            'local mode, `device="cuda"`': (file, {"device": "cuda", "workers": arguments.workers}),
            "gRPC, `.cuda()` in the loop": (gateway.grpc, {}),
        }
        for _ in range(arguments.rounds):
            rate = samples_a_second(step, itertools.repeat(resident), arguments.steps)
            rates[_RESIDENT].append(rate)
            for who, (target, extra) in loaders.items():
                with DataLoader(
                    target, "photos", _BATCH_SIZE, seed=fresh_seed(), **extra
                ) as loader:
                    images = (batch["image"] for batch in loader.forever())
                    rates[who].append(samples_a_second(step, images, arguments.steps))
    print(f"{torch.cuda.get_device_name()}, {arguments.workers} workers")
    for who, each in rates.items():
        rate, most = statistics.median(each), statistics.median(rates[_RESIDENT])
        print(f"| {who} | {rate:.0f} | {min(each):.0f}-{max(each):.0f} | {rate / most:.1%} |")


if __name__ == "__main__":
    main()
