"""Hugging Face's Trainer on Batchwell's loaders; see docs/trainers.md."""

import inspect
import itertools
import math
from typing import Any

import torch
import transformers

from batchwell._dataset.loader import DatasetLoader
from batchwell._dataset.snapshots import samplers_of
from batchwell._dataset.with_accelerate import take_over
from batchwell._transformers.bookmark import Bookmark, bookmark_path
from batchwell._transformers.inputs import Collated, Inputs
from batchwell._transformers.passes import Scoring, Training, in_order
from batchwell.torch import DataLoader, PipelineLoader
from batchwell.wire.batch import Array
from batchwell.wire.errors import InvalidInput

__all__ = ["Seq2SeqTrainer", "Trainer"]

# Without one of these, the Trainer would pass this class by, and resume at the wrong batch.
_HOOKS: tuple[str, ...] = (
    "_get_dataloader",
    "_inner_training_loop",
    "_init_training_state",
    "_run_epoch",
)
_HOOKS += ("_save_rng_state", "get_resumed_dataloader", "set_initial_training_values")
if not all(hasattr(transformers.Trainer, name) for name in _HOOKS):
    raise ImportError(
        f"batchwell.transformers does not fit transformers {transformers.__version__}; install 5.27"
    )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes datasets as the original does, and a `batchwell.torch.DataLoader` in place of any."""

    scored_rows: Array | None = None  # of the last predictions that a pipeline gave, in order
    _training: Any = None  # the training loader, if Batchwell runs it
    compute_metrics: Any
    _scoring: Scoring | None = None
    _checkpoint: str | None = None
    _restored: Bookmark | None = None
    _is_bypassed = False  # for this epoch, by a loader of torch's that skips its first batches
    _epoch = 0

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        evaluated = given.get("eval_dataset")
        sets = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
        are_loaders = {
            isinstance(each, DataLoader)
            for each in (given.get("train_dataset"), *sets)
            if each is not None
        }
        if given.get("data_collator") is not None and are_loaders == {True}:
            raise InvalidInput(
                "a loader's batches are collated already, so data_collator would never run; make "
                "it the loader's collate_fn, or the 'collate' of the pipeline's source"
            )
        super().__init__(*arguments, **keywords)

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *more: Any, **keywords: Any
    ) -> Any:
        is_training = keywords.get("is_training")
        if is_training and isinstance(dataset, DataLoader):
            self._follow_batch_size(dataset)
        if isinstance(dataset, PipelineLoader):
            loader: Any = (Training if is_training else Scoring)(
                self.accelerator, dataset, self._inputs()
            )
        elif isinstance(dataset, DatasetLoader):
            loader = self._prepared(dataset)
        else:
            loader = super()._get_dataloader(dataset, description, batch_size, *more, **keywords)
            if not isinstance(dataset, torch.utils.data.IterableDataset):
                take_over(loader, DatasetLoader)
        base = getattr(loader, "base_dataloader", None)
        if is_training:
            is_ours = isinstance(loader, Training) or isinstance(base, DatasetLoader)
            self._training = loader if is_ours and self.get_sp_size() == 1 else None
        elif isinstance(base, DatasetLoader) and base.generator is None:
            # Or an evaluation after a checkpoint would draw what the resumed run's dropout draws.
            base.generator = torch.Generator().manual_seed(self.args.seed)
        return loader

    def _follow_batch_size(self, loader: Any) -> None:
        if self.args.auto_find_batch_size:
            raise InvalidInput("a loader has its own batch_size; turn auto_find_batch_size off")
        if size := loader.batch_size:
            self._train_batch_size = size
            self.args.per_device_train_batch_size = size // max(self.args.n_gpu, 1)

    def _prepared(self, loader: DatasetLoader[Any]) -> Any:
        if any(getattr(each, "num_replicas", 1) > 1 for each in samplers_of(loader).values()):
            raise InvalidInput(
                "the Trainer splits a loader over the ranks by itself; remove its "
                "DistributedSampler, and pass shuffle=True"
            )
        prepared = self.accelerator.prepare_data_loader(loader)
        take_over(prepared, DatasetLoader)
        prepared.base_dataloader.collate_fn = Collated(loader.collate_fn, self._inputs())
        return prepared

    def _inputs(self) -> Inputs:
        self._set_signature_columns_if_needed()
        return Inputs(frozenset(self._signature_columns), not self.args.remove_unused_columns)

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        self._checkpoint, self._training = keywords.get("resume_from_checkpoint"), None
        return super()._inner_training_loop(*arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The original takes all epochs to be as long as the first, which groups can prevent."""
        if isinstance(dataloader, Training):
            dataloader.set_epoch(0)
        self._restored = self._restore()  # first, as it may choose a version of another length
        epochs, *rest, updates = super().set_initial_training_values(args, dataloader)
        if not (isinstance(dataloader, Training) and dataloader.loader._known().grouped):
            return epochs, *rest, updates
        lengths = (self._updates_in(dataloader.steps_in(epoch)) for epoch in itertools.count())
        if args.max_steps > 0:
            totals = enumerate(itertools.accumulate(lengths), 1)
            epochs = next(count for count, total in totals if total >= updates)
        else:
            *whole, last = itertools.islice(lengths, epochs)
            updates = sum(whole) + math.ceil(last * (args.num_train_epochs - len(whole)))
        return epochs, *rest, updates

    def _updates_in(self, steps: int) -> int:
        return max(math.ceil(steps / int(self.args.gradient_accumulation_steps)), 1)

    def _run_epoch(self, **keywords: Any) -> Any:
        self._epoch, self._is_bypassed = keywords["epoch"], False
        if isinstance(self._training, Training):
            steps = self._training.steps_in(self._epoch)
            keywords.update(
                steps_in_epoch=steps, num_update_steps_per_epoch=self._updates_in(steps)
            )
        return super()._run_epoch(**keywords)

    def _layout(self) -> dict[str, int]:
        training = self._training
        layout = {"gradient_accumulation_steps": self.args.gradient_accumulation_steps}
        if isinstance(training, Training):
            return layout | {"global batch size": training.loader.state_dict()["global_batch_size"]}
        layout |= {"processes": self.args.world_size, "batch size": self._train_batch_size}
        return layout | {"batches": len(training), "rows": len(training.dataset)}

    def _save_rng_state(self, output_dir: str) -> None:
        """The one part of a checkpoint that every process writes."""
        super()._save_rng_state(output_dir)
        path = bookmark_path(output_dir, self.args.process_index)
        if mark := self._bookmark():
            mark.write(path)
        else:
            path.unlink(missing_ok=True)  # an earlier run's

    def _bookmark(self) -> Bookmark | None:
        if (training := self._training) is None or self._is_bypassed:
            return None
        is_pipeline = isinstance(training, Training)
        state = training.state if is_pipeline else training.state_dict()
        if state and (state.get("finished") or not state.get("is_under_way", True)):
            return Bookmark(self._epoch + 1, 0, self._layout(), state)
        if self.control.should_epoch_stop:  # a dataset's loader would finish the pass
            return Bookmark(self._epoch + 1, 0, self._layout(), (is_pipeline and state) or {})
        return Bookmark(self._epoch, state["step"], self._layout(), state) if state else None

    def _restore(self) -> Bookmark | None:
        training, checkpoint = self._training, self._checkpoint
        if training is None or checkpoint is None or self.args.ignore_data_skip:
            return None
        if not (mark := Bookmark.read(checkpoint, self.args.process_index)):
            return None
        is_pipeline, layout = isinstance(training, Training), self._layout()
        if mark.layout != layout:
            if not is_pipeline:  # then a dataset is skipped through as the original would
                return None
            if mark.step:
                raise InvalidInput(
                    f"{checkpoint} is from the middle of an epoch with {mark.layout}, and this run "
                    f"has {layout}; restore these, or set ignore_data_skip=True"
                )
        if mark.loader:
            (training.loader if is_pipeline else training).load_state_dict(mark.loader)
        return mark

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        counted = super()._init_training_state(*arguments, **keywords)
        return (self._restored.epoch, self._restored.step) if self._restored else counted

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._restored:
            return dataloader
        if isinstance(dataloader, Training):
            dataloader.batches_to_drop = num_batches
            return dataloader
        self._is_bypassed = True
        return super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, Scoring):
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        args, compute_metrics = self.args, self.compute_metrics
        averages = args.average_tokens_across_devices
        # That way of averaging would count the row of a process that has no valid one.
        args.average_tokens_across_devices = False
        self._scoring, self.gather_function = dataloader, dataloader.gather

        def compute_in_order(prediction: Any) -> Any:
            parts, (_, order) = vars(prediction), dataloader.order()
            names = ("predictions", "label_ids", "inputs", "losses")
            ordered = {name: in_order(parts[name], order) for name in names}
            return compute_metrics(transformers.EvalPrediction(**ordered))

        is_joined = args.eval_do_concat_batches
        if compute_metrics and is_joined and not args.batch_eval_metrics:
            self.compute_metrics = compute_in_order
        try:
            output = super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            args.average_tokens_across_devices, self.compute_metrics = averages, compute_metrics
            self._scoring, self.gather_function = None, self.accelerator.gather_for_metrics
        rows, order = dataloader.order()
        if not is_joined:
            self.scored_rows = rows[order.argsort()]
            return output._replace(num_samples=len(rows))
        self.scored_rows = rows
        predictions, labels = in_order(output.predictions, order), in_order(output.label_ids, order)
        return output._replace(predictions=predictions, label_ids=labels, num_samples=len(rows))

    def prediction_step(self, *arguments: Any, **keywords: Any) -> Any:
        loss, logits, labels = super().prediction_step(*arguments, **keywords)
        if self._scoring is not None:
            self._scoring.has_loss = loss is not None
        return loss, logits, labels


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """The same for models that generate."""
