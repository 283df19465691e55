"""A callback that keeps Lightning's count of batches in step with the loader's.

Every Trainer gets it through an entry point. Lightning has no public way to do this, so its loops
are touched only where they hold a Batchwell loader.
"""

import importlib
import math
from dataclasses import asdict
from typing import Any

from batchwell import _ranks as ranks
from batchwell._dataset.loader import DatasetLoader
from batchwell._dataset.state import is_state as is_datasets_state
from batchwell._loader import Loader
from batchwell._progress import is_state


def for_lightning() -> Any:
    return _callback("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _callback("pytorch_lightning")


def _callback(package: str) -> Any:
    """Each of Lightning's two packages has its own base class."""
    bases = (_Hooks, importlib.import_module(package).Callback)
    return type("BatchwellCallback", bases, {"__reduce__": lambda _: (_callback, (package,))})()


class _Hooks:
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ranks.declared[id(self)] = _share(trainer)

    def teardown(self, *_: Any, **__: Any) -> None:
        ranks.declared.pop(id(self), None)

    on_exception = teardown

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = trainer.fit_loop
        _align_datasets(loop, checkpoint)
        if not _loaders(loop):
            return
        counts = loop.epoch_loop.batch_progress.current
        ranks.declared[id(checkpoint)] = _share(trainer)  # `fit` may have ended
        try:
            for loader, state in zip(_loaders(loop), _states(checkpoint), strict=False):
                state.update(loader.state_dict())
                # An exception or a signal struck inside a step, which Lightning will take again.
                if counts.ready > counts.processed:
                    state.update(asdict(loader._progress.before_last_batch))
        finally:
            del ranks.declared[id(checkpoint)]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            _reopen_stopped_epoch(checkpoint)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        # Lightning loads no state from the end of an epoch, and would repeat the first one's order.
        unread = filter(is_datasets_state, loop._combined_loader_states_to_load)
        for loader, state in zip(_loaders(loop, DatasetLoader), unread, strict=False):
            loader.load_state_dict(state)
        if not (loop.restarting and _loaders(loop, (Loader, DatasetLoader))):
            return
        epochs = loop.epoch_progress.current
        if epochs.started <= epochs.processed and loop.epoch_loop.batch_progress.is_last_batch:
            _begin_afresh(loop)
            return
        # `estimated_stepping_batches` sets the loaders up before their states have been read.
        loop._load_combined_loader_states()
        for loader in _loaders(loop):
            # Beside a longer loader it goes round several times in one of Lightning's epochs.
            loader._progress.skips_next_choice = loader.epoch > epochs.processed
        _measure_training(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        has_changed = _loaders(trainer.fit_loop) and _measure_training(trainer)
        if has_changed and (bar := trainer.progress_bar_callback):  # it read the length before
            bar.on_train_epoch_start(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop.epoch_loop.val_loop
        if trainer.state.fn == "fit" and not trainer.sanity_checking and _loaders(loop):
            _measure(loop, trainer.limit_val_batches)


def _share(trainer: Any) -> tuple[int, int]:
    share = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return share["rank"], share["num_replicas"]


def _states(checkpoint: dict[str, Any], is_wanted: Any = is_state) -> list[dict[str, Any]]:
    saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
    return list(filter(is_wanted, saved.get("combined_loader", ())))


def _loaders(loop: Any, kinds: Any = Loader) -> list[Any]:
    iterables = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
    return [each for each in iterables if isinstance(each, kinds)]


def _align_datasets(loop: Any, checkpoint: dict[str, Any]) -> None:
    """Lightning ends a pass without asking for more, and may hold batches that it has not used."""
    states = _states(checkpoint, is_datasets_state)
    for loader, state in zip(_loaders(loop, DatasetLoader), states, strict=False):
        # A loader that also validates has a second pass open.
        if loader._course.lead_with(getattr(loop._combined_loader._iterator, "iterators", [])):
            state.update(loader.state_dict())
        progress = loop.epoch_loop.batch_progress
        is_in_step = progress.current.ready > progress.current.processed
        if progress.is_last_batch and not is_in_step:
            state.update(loader._course.save(loader, as_ended=True))
        elif state["is_under_way"] and not loader._course.is_loaded:
            unused = len(getattr(loop._data_fetcher, "batches", ())) + is_in_step
            state["step"] = max(state["step"] - unused, 0)


def _reopen_stopped_epoch(checkpoint: dict[str, Any]) -> None:
    """An epoch that `max_steps` or `max_time` cut short is saved as ended, losing its rest."""
    states, of_datasets = _states(checkpoint), _states(checkpoint, is_datasets_state)
    if not (states or of_datasets):
        return
    saved = checkpoint["loops"]["fit_loop"]
    epochs = saved["epoch_progress"]
    last = epochs["current"]["processed"] - 1
    if (
        saved["epoch_loop.batch_progress"]["is_last_batch"]
        or epochs["current"]["started"] > last + 1
    ):
        return
    is_open = any(state["is_under_way"] and state["step"] for state in of_datasets)
    if is_open or any(state["epoch"] == last and not state["finished"] for state in states):
        for counts in (epochs["current"], epochs["total"]):
            counts["processed"] = counts["completed"] = counts["processed"] - 1


def _begin_afresh(loop: Any) -> None:
    """Goes on after an epoch's last batch as if there had been no checkpoint.

    Lightning would measure the old epoch's count of batches against the new epoch's length, and
    under `max_steps` end the new epoch at once.
    """
    batches = loop.epoch_loop
    if batches.restarted_on_train_batch_end:
        batches.batch_progress.increment_completed()
        batches._batches_that_stepped += 1
    for counts in (loop.epoch_progress.current, loop.epoch_progress.total):
        counts.ready = counts.started = counts.completed = counts.processed
    loop._restarting = batches.restarting = False
    for each in (loop, batches, batches.val_loop):
        each.reset_restart_stage()


def _measure(loop: Any, limit: int | float) -> int | None:
    """Lightning reads a loader's length once, but buckets may give each epoch another."""
    combined, fetcher = loop._combined_loader, loop._data_fetcher
    for number, loader in enumerate(combined.flattened):
        if isinstance(loader, Loader):
            steps = min(len(loader), limit) if isinstance(limit, int) else len(loader) * limit
            combined.limits[number] = max(1, int(steps))  # its iterator holds this very list
    if fetcher.length is None:  # beside an iterable without a length
        return None
    fetcher.length = steps = len(combined)
    return steps


def _measure_training(trainer: Any) -> bool:
    """Returns whether the length has changed."""
    loop, interval = trainer.fit_loop, trainer.val_check_interval
    steps = _measure(loop, trainer.limit_train_batches)
    if steps is None or steps == loop.max_batches:
        return False
    loop.max_batches = steps
    if trainer.val_check_batch is None:  # validation goes by the clock
        return True
    if isinstance(interval, float):
        trainer.val_check_batch = max(1, math.floor(steps * interval))
    elif trainer.check_val_every_n_epoch is not None:
        trainer.val_check_batch = min(interval, steps)
    return True
