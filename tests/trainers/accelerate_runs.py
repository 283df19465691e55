"""Evaluates on two processes. Writes the rows that each was given, and those that were scored."""

import json
import sys
from pathlib import Path

import accelerate

from batchwell.accelerate import prepare
from batchwell.torch import DataLoader


def evaluate(accelerator, pipeline, **arguments):
    own, scored = [], []
    with prepare(accelerator, DataLoader(sys.argv[1], pipeline, 8, **arguments)) as loader:
        for batch in loader:
            tensors = {"rows": batch["index"], "loss": batch["image"].mean()}
            gathered = accelerator.gather_for_metrics(tensors)
            rows = gathered["rows"].tolist()
            assert len(gathered["loss"]) == 2
            assert accelerator.gather_for_metrics(batch["name"]) == [f"toy-{row}" for row in rows]
            own += batch["index"].tolist()
            scored += rows
    return {"own": own, "scored": scored}


if __name__ == "__main__":
    accelerator = accelerate.Accelerator()
    results = {
        "20 rows": evaluate(accelerator, "toy", subset=20),
        "groups": evaluate(accelerator, "grouped"),
    }
    # DeepSpeed itself needs GPUs, so only its configuration is put in place.
    config = {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 1}}
    accelerate.state.AcceleratorState.deepspeed_plugin = accelerate.DeepSpeedPlugin(config)
    results["one model"] = evaluate(accelerator, "toy", subset=20)
    with DataLoader(sys.argv[1], "toy", 8, subset=20) as loader:
        results["unprepared"] = [row for batch in loader for row in batch["index"].tolist()]
    Path(f"rank_{accelerator.process_index}.json").write_text(json.dumps(results))
    accelerator.end_training()
