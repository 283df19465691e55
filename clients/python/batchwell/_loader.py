"""The loader that a trainer iterates."""

import copy
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from batchwell import _settings as settings
from batchwell import _torch_workers as torch_workers
from batchwell._batches import BadSampleTally, Finisher, Info
from batchwell._column import fetch_column
from batchwell._connection import Connection, log
from batchwell._feed import Delivery
from batchwell._progress import (
    Order,
    Place,
    Progress,
    data_fingerprint,
    dump_state,
    fit_place,
    parse_state,
    version_of,
)
from batchwell._ranks import find_rank
from batchwell._session import Session
from batchwell._stats import Stopwatch
from batchwell.wire.addresses import Target, parse_target
from batchwell.wire.errors import Changed, Error, InvalidInput
from batchwell.wire.messages import Description, Request

L = TypeVar("L", bound="Loader")


class Loader:
    """Yields batches of numpy arrays; one pass is one epoch. docs/loader.md has the arguments.

    `target` is a gateway's address, several of them, or a pipelines file to run locally.
    """

    _checked_in: int | None = None  # a process id
    _is_starting = True  # the next pass is one at which gateways compare the job's ranks
    _rows: Sequence[int] = ()  # of the batch that a pass gave last
    _valid: Sequence[bool] = ()

    def __init__(
        self,
        target: Target,
        pipeline: str | None = None,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shard: bool = True,
        drop_last: bool = False,
        split: str | None = None,
        subset: int | Sequence[int] | None = None,
        options: Mapping[str, Any] | None = None,
        columns: settings.Columns = None,
        with_info: bool = False,
        normalize: bool = True,
        max_bad: float = 0.01,
        prefetch: int = 2,
        timeout: float = 300,
        token: str | None = None,
        workers: int | None = None,
    ) -> None:
        self._addresses = parse_target(target)
        self._template = Request(
            pipeline="" if pipeline is None else str(pipeline),
            batch_size=settings.whole_number("batch_size", batch_size, 1),
            shuffle=bool(shuffle),
            seed=settings.whole_number("seed", seed, bits=64),
            drop_last=bool(drop_last),
            split=settings.optional_name("split", split),
            options=settings.plain_options(options),
            **settings.subset_fields(subset),
        )
        self._rank = settings.optional_number("rank", rank, 0)
        self._world_size = settings.optional_number("world_size", world_size, 1)
        self._workers = settings.optional_number("workers", workers, 1)
        self._prefetch = settings.whole_number("prefetch", prefetch)
        self._max_bad = settings.share("max_bad", max_bad)
        self._timeout = settings.seconds("timeout", timeout)
        self._columns, self._normalize = settings.checked_columns(columns), bool(normalize)
        self._shard, self._with_info, self._token = shard, with_info, token
        self._progress = Progress()
        self._stopwatch = Stopwatch()
        self._warned_of_sharding = False
        self._made_in = os.getpid()
        self._described: tuple[Request, Description] | None = None
        self._session: Session | None = None

    @property
    def batch_size(self) -> int:
        return self._template.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the current or last pass, or the one that was set or loaded."""
        return self._progress.place.epoch

    @property
    def step(self) -> int:
        """The batches of that epoch that have been handed over."""
        return self._progress.place.step

    @property
    def meta(self) -> dict[str, Any]:
        """What sizes a model: shapes, skeleton, resolved options."""
        return copy.deepcopy(self._known().meta)

    @property
    def version(self) -> str:
        """The pipeline's version that this loader keeps to."""
        return self._known().version

    @property
    def dataset(self) -> "_Rows":
        return _Rows(self)

    @property
    def sampler(self) -> "_Sampler":
        return _Sampler(self)

    def __len__(self) -> int:
        return self._describe(self._request(self._progress.coming_epoch)).steps

    def __bool__(self) -> bool:
        return True  # or `if loader:` would connect, to ask for the length

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(endless=False)

    def forever(self) -> Iterator[Any]:
        """Yields full batches, epoch after epoch. Each epoch's incomplete step is left out."""
        return self._iterate(endless=True)

    def peek(self) -> Any:
        """Returns the first batch of the next pass, and changes nothing."""
        start = self._progress.next_start()
        request = self._pinned(self._request(start.epoch), start)
        session = self._open_session()
        feed = session.feed(request, self._make_finisher())
        try:
            return self._present(feed.take())
        finally:
            session.drop(feed)

    def column(self, name: str) -> Any:
        """A value for each of the loader's rows: an array of numbers, or else a list."""
        column = settings.optional_name("the column", name)
        request = dataclasses.replace(_bound(self._template, self._known()), column=column)
        return fetch_column(self._open_session().connection, request)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass."""
        self._progress.choose_epoch(settings.whole_number("epoch", epoch, bits=62))

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed over so far, in JSON values, alike on all ranks."""
        return dump_state(self._progress.place, self._order(self._known()))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next pass go on from `state`, on the version that it was saved on.

        `strict=False` moves to the newest version, and accepts other data or seeds.
        """
        place, saved = parse_state(state)
        version, lost = version_of(saved) if strict else "", None
        try:
            description = self._description_of(version)
        except Changed as error:
            description, lost = self._known(), error
        try:
            place = fit_place(place, saved, self._order(description), description.grouped, strict)
        except InvalidInput as error:
            raise InvalidInput(f"{error} ({lost})" if lost else error) from None
        if lost:
            log.warning("the checkpoint goes on with the newest options and code, since %s", lost)
        elif description.version != description.newest_version:
            log.warning(
                "the checkpoint goes on with its own version of %r, not with the newest; "
                "strict=False would move it there",
                description.meta["pipeline"],
            )
        if not self._described or self._described[1].version != description.version:
            self._described = self._template, description
        self._is_starting = True
        self._progress.restore(place)

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """How much of its time this trainer has waited for batches, since the last reset."""
        return self._stopwatch.stats(reset)

    def close(self) -> None:
        """Frees the stream and stops local workers. A later pass opens them again."""
        if session := self._session:
            self._session = None
            self._finalizer.detach()
            # The collector may end a `with` block on a thread that closing would wait for.
            if threading.current_thread().name.startswith("batchwell-"):
                session.do_aside(session.close)
            else:
                session.close()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_session": None, "_progress": copy.copy(self._progress)}
        state.pop("_finalizer", None)
        del state["_stopwatch"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stopwatch=Stopwatch())

    def __repr__(self) -> str:
        target, name = ",".join(self._addresses), self._template.pipeline
        return f"{type(self).__name__}({target!r}, {name!r}, batch_size={self.batch_size})"

    def _iterate(self, endless: bool) -> Generator[Any, None, None]:
        while (yield from self._run_pass(endless)):
            pass

    def _run_pass(self, endless: bool) -> Generator[Any, None, bool]:
        """Returns whether a state was loaded meanwhile, from which the iterator must go on."""
        start, restores = self._progress.next_start(endless), self._progress.restores
        request = self._request(start.epoch, for_pass=True)
        self._check_torch_worker(request)
        if start.finished and not endless:
            self._progress.end_pass(self._progress.begin_pass(start))
            return False
        drop_last = request.drop_last or endless
        request = self._pinned(
            dataclasses.replace(request, drop_last=drop_last, is_first=self._is_starting), start
        )
        tally = BadSampleTally(self._max_bad, request, self._known())
        session = self._open_session()
        feed, owned, token = session.feed(request, self._make_finisher()), True, None
        try:
            while owned and restores == self._progress.restores:
                if session.is_inherited:
                    raise Error("a pass cannot go on in a forked process; iterate the loader again")
                delivery = self._stopwatch.take(feed)
                header, self._is_starting = delivery.header, False
                # Only now, so that after an error the next pass tries the same start again.
                token = token or self._progress.begin_pass(start)
                overran = not endless and header.epoch != start.epoch
                if overran:  # what the checkpoint left of its epoch was less than a step
                    feed.put_back(delivery)
                else:
                    tally.count(header.epoch, delivery.envelope)
                    self._rows, self._valid = delivery.envelope.rows, delivery.envelope.valid
                    self._progress.advance(token, header)
                # Handed on before the last yield, since many loops never ask for more.
                if overran or (header.last and not endless):
                    session.keep(feed)
                    owned = False
                if not overran:
                    yield self._present(delivery)
                del delivery
            return owned
        except BaseException as error:
            self._progress.end_pass(token, failed=not isinstance(error, GeneratorExit))
            raise
        finally:
            self._progress.end_pass(token)
            if owned:
                session.drop(feed)

    def _check_torch_worker(self, request: Request) -> None:
        if self._checked_in != os.getpid():  # a worker that persists counts its epochs rightly
            has_own_rank = self._made_in == os.getpid() and self._rank is not None
            torch_workers.check(request, has_own_rank, self._progress.has_chosen_epoch)
            self._checked_in = os.getpid()

    def _present(self, delivery: Delivery) -> Any:
        if self._with_info:
            return delivery.batch, Info.of(delivery.header, delivery.envelope)
        return delivery.batch

    def _request(self, epoch: int, for_pass: bool = False) -> Request:
        rank, world_size = (
            find_rank(self._rank, self._world_size, for_pass) if self._shard else (0, 1)
        )
        detected = self._world_size is None and world_size > 1
        if detected and not self._template.shuffle and not self._warned_of_sharding:
            self._warned_of_sharding = True
            warnings.warn(
                f"this loader has shuffle=False and is split over {world_size} ranks, so each sees "
                "a part of the data; pass shard=False to give this process everything",
                stacklevel=3,
            )
        return dataclasses.replace(self._template, rank=rank, world_size=world_size, epoch=epoch)

    def _pinned(self, request: Request, start: Place) -> Request:
        """The request at `start`, bound to the bytes that this loader first heard of."""
        epoch, position = (start.epoch + 1, 0) if start.finished else (start.epoch, start.position)
        return dataclasses.replace(_bound(request, self._known()), epoch=epoch, position=position)

    def _order(self, description: Description) -> Order:
        request = self._request(0)
        global_batch_size = request.batch_size * request.world_size
        return Order(
            data_fingerprint(description), request.seed, request.shuffle, global_batch_size
        )

    def _description_of(self, version: str) -> Description:
        """An empty version asks for the newest."""
        if self._described and self._described[1].version == version:
            return self._described[1]
        request = dataclasses.replace(self._template, version=version)
        return self._open_session().connection.describe(request)

    def _known(self) -> Description:
        """Any description, for what depends neither on the epoch nor on the ranks."""
        if self._described:
            return self._described[1]
        return self._describe(self._template)  # a launcher may not have set the rank yet

    def _describe(self, request: Request) -> Description:
        pinned = request
        if self._described:
            asked, description = self._described
            if not description.grouped:  # then every epoch has the same number of steps
                asked = dataclasses.replace(asked, epoch=request.epoch)
            if asked == request:
                return description
            pinned = _bound(request, description)
        self._described = request, self._open_session().connection.describe(pinned)
        return self._described[1]

    def _make_finisher(self) -> Finisher:
        return Finisher(self._columns, self._normalize)

    def _open_session(self) -> Session:
        if self._session is None or self._session.is_inherited:
            token = self._token or os.environ.get("BATCHWELL_TOKEN")
            connection = Connection(
                self._addresses, self._template.pipeline, token, self._workers, self._timeout
            )
            self._session = session = Session(connection, self._prefetch)
            self._finalizer = weakref.finalize(self, session.do_aside, session.close)
            self._finalizer.atexit = False
        return self._session


def _bound(request: Request, description: Description) -> Request:
    return dataclasses.replace(
        request,
        pipeline=request.pipeline or description.meta["pipeline"],
        version=description.version,
        output_fingerprint=description.output_fingerprint,
    )


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Stands where training code expects a dataset, to answer `len`."""

    _loader: Loader

    def __len__(self) -> int:
        return self._loader._known().rows


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Stands where training code expects a DistributedSampler."""

    _loader: Loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
