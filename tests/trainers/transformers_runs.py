"""Tiny models for the Trainer. As a script, it runs them on the ranks of torchrun."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from batchwell.torch import DataLoader
from tests.harness.vision import import_torchvision
from tests.trainers.sentences import Sentences

import_torchvision()  # before transformers does

from batchwell.transformers import Trainer  # noqa: E402


def make_model(dropout=0.1):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=32,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.5,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.BertForSequenceClassification(config)


def arguments(folder, **more):
    usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.02}
    usual |= {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
    return transformers.TrainingArguments(str(folder), **usual | more)


def train(folder, data, resume=None, evaluated=None, kind=Trainer, model=None, **more):
    """Returns the trainer, with `seen`: the first tokens of each batch that it trained on."""
    model, seen = model or make_model(), []

    def note(module, _, inputs):
        if module.training:
            main = inputs[module.main_input_name]
            seen.append(main.flatten(1)[:, 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    trainer = kind(model, arguments(folder, **more), train_dataset=data, eval_dataset=evaluated)
    trainer.train(resume and str(resume))
    trainer.seen = seen
    return trainer


def weights(trainer):
    return torch.cat([each.flatten() for each in trainer.model.parameters()]).tolist()


def first_tokens(prediction):
    rows = prediction.inputs[:, 0]
    assert (prediction.label_ids == rows % 2).all() and len(prediction.predictions) == len(rows)
    return {"rows": rows.tolist()}


def scorer(folder, sets=None, **more):
    more = arguments(folder, include_for_metrics=["inputs"], **more)
    return Trainer(make_model(), more, eval_dataset=sets, compute_metrics=first_tokens)


def by_itself(rows):
    """The logits and the mean loss of these rows, with no loader and no Trainer."""
    samples = [Sentences(noisy=False)[row] for row in rows]
    tokens = torch.tensor(np.stack([each["input_ids"] for each in samples]))
    with torch.no_grad():
        output = make_model().eval()(tokens, labels=torch.tensor([it["label"] for it in samples]))
    return output.logits.numpy(), output.loss.item()


def _on_ranks(address):
    results = {}
    for name, make in {
        "pipeline": lambda: DataLoader(address, "noisy", 2),
        "loader": lambda: DataLoader(Sentences(), 2, shuffle=True, num_workers=1),
        "dataset": Sentences,
    }.items():
        more = {"gradient_accumulation_steps": 4, "num_train_epochs": 3, "save_steps": 1}
        whole = train(f"{name}/whole", make(), **more)
        whole.accelerator.wait_for_everyone()
        resumed = train(f"{name}/resumed", make(), f"{name}/whole/checkpoint-3", **more)
        results[name] = [{"seen": it.seen, "weights": weights(it)} for it in (whole, resumed)]

    def clean(**more):
        return DataLoader(address, "clean", 4, **more)

    sets = {
        "uneven": clean(subset=19),
        "idle": clean(subset=17, shuffle=False),  # its last step has one row, for two ranks
        "unsharded": clean(subset=9, shard=False),
        "bad": DataLoader(address, "bad", 4, max_bad=1),
        "dataset": Sentences(19, noisy=False),
        "loader": DataLoader(Sentences(19, noisy=False), 4),
    }
    trainer = scorer("scored", sets)
    results["metrics"] = trainer.evaluate()
    results["logits"] = trainer.predict(clean(subset=[9, 3, 20, 4, 0])).predictions.tolist()
    results["rows"] = trainer.scored_rows.tolist()
    Path(f"rank_{trainer.args.process_index}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _on_ranks(sys.argv[1])
