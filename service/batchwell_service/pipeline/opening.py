"""Opens a version for a service that is at work, so whatever is slow or unsafe runs in a child."""

import errno
import logging
import threading
from pathlib import Path

from batchwell.wire.errors import Changed, InvalidInput, Unavailable
from batchwell_service.data.index_store import Damaged
from batchwell_service.pipeline.archive import VERSION, Archive, NotKept
from batchwell_service.pipeline.blueprint import Blueprint
from batchwell_service.pipeline.config import PipelineSpec
from batchwell_service.pipeline.opened import Pipeline
from batchwell_service.pipeline.trial import check_apart, scan_apart
from batchwell_service.usercode.editions import forget_other_editions
from batchwell_service.usercode.edits import refuse_edited
from batchwell_service.usercode.fingerprints import Digests

log = logging.getLogger("batchwell")
_importing = threading.Lock()


def open_anew(spec: PipelineSpec | Blueprint, cache_dir: Path, has_workers: bool) -> Pipeline:
    """The user's code is imported here only once a child has survived that."""
    blueprint, spec = (spec, spec.spec) if isinstance(spec, Blueprint) else (None, spec)
    try:
        indexes, code_files = scan_apart(spec, cache_dir)
    except (InvalidInput, OSError) as error:
        is_named = str(error).startswith(spec.where)
        raise InvalidInput(error if is_named else f"pipeline {spec.name!r}: {error}") from error
    return Pipeline.open(
        blueprint or _blueprint(spec, code_files), cache_dir, has_workers, indexes=indexes
    )


def revive(archive: Archive, name: str, version: str, cache_dir: Path) -> Pipeline:
    """Raises Changed, with the reason, if the version would not give what it gave."""
    record, indexes = archive.find(name, version)
    refuse_edited(record.code_files)
    try:
        blueprint = _blueprint(record.spec, record.code_files)
        if blueprint.index_layout() != record.layout:
            raise Changed("its index is from a release that stored other things")
        pipeline = Pipeline(blueprint, indexes, cache_dir)
    except (InvalidInput, OSError) as error:
        raise Changed(str(error)) from error
    pipeline.version = version  # which an upgrade would change
    return checked(pipeline)


def revive_from_store(newest: Pipeline, version: str, cache_dir: Path) -> Pipeline:
    """One that differs from the newest only in its data. The store holds no options."""
    lacking = NotKept("neither the cache folder nor the index store has it, with these options")
    try:
        with newest.blueprint.sharing(cache_dir) as sharing:
            indexes = sharing.indexes_of(version) if VERSION.fullmatch(version) else None
        pipeline = Pipeline(newest.blueprint, indexes, cache_dir) if indexes else None
    except OSError as error:
        is_lasting = isinstance(error, Damaged) or error.errno == errno.EACCES
        raise (NotKept if is_lasting else Unavailable)(f"the index store fails: {error}") from None
    except InvalidInput as error:
        raise lacking from error
    if not pipeline or pipeline.version != version:
        raise lacking
    return checked(pipeline)


def publish(pipeline: Pipeline, began: float) -> None:
    """A service does without a store that it cannot write to."""
    assert pipeline.cache_dir
    try:
        with pipeline.blueprint.sharing(pipeline.cache_dir) as sharing:
            sharing.publish(pipeline.version, pipeline.indexes, began)
    except (InvalidInput, OSError) as error:
        log.warning("the index of %r is not published for others: %s", pipeline.name, error)


def checked(pipeline: Pipeline) -> Pipeline:
    """Raises Changed unless its code and its files are as they were."""
    refuse_edited(pipeline.blueprint.code_files())
    try:
        check_apart(pipeline.spec, pipeline.indexes)
    except InvalidInput as error:
        raise Changed(str(error)) from error
    return pipeline


def _blueprint(spec: PipelineSpec, code_files: Digests) -> Blueprint:
    with _importing:
        forget_other_editions(code_files)
        return Blueprint(spec)
