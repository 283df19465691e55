from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("protocol", "codecs", "pipeline", "batch_size", "shuffle", "seed", "rank", "world_size", "drop_last", "subset_first", "subset_rows", "options_json", "epoch", "position", "output_fingerprint", "limit", "trainer", "split", "column", "version", "is_first", "bears_quiet")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CODECS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DROP_LAST_FIELD_NUMBER: _ClassVar[int]
    SUBSET_FIRST_FIELD_NUMBER: _ClassVar[int]
    SUBSET_ROWS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_FIRST_FIELD_NUMBER: _ClassVar[int]
    BEARS_QUIET_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    codecs: _containers.RepeatedScalarFieldContainer[str]
    pipeline: str
    batch_size: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    subset_first: int
    subset_rows: _containers.RepeatedScalarFieldContainer[int]
    options_json: str
    epoch: int
    position: int
    output_fingerprint: str
    limit: int
    trainer: str
    split: str
    column: str
    version: str
    is_first: bool
    bears_quiet: bool
    def __init__(self, protocol: _Optional[int] = ..., codecs: _Optional[_Iterable[str]] = ..., pipeline: _Optional[str] = ..., batch_size: _Optional[int] = ..., shuffle: bool = ..., seed: _Optional[int] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., drop_last: bool = ..., subset_first: _Optional[int] = ..., subset_rows: _Optional[_Iterable[int]] = ..., options_json: _Optional[str] = ..., epoch: _Optional[int] = ..., position: _Optional[int] = ..., output_fingerprint: _Optional[str] = ..., limit: _Optional[int] = ..., trainer: _Optional[str] = ..., split: _Optional[str] = ..., column: _Optional[str] = ..., version: _Optional[str] = ..., is_first: bool = ..., bears_quiet: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("plan_fingerprint", "output_fingerprint", "rows", "steps", "grouped", "meta_json", "checksums", "samples", "version", "newest_version")
    class ChecksumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PLAN_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    GROUPED_FIELD_NUMBER: _ClassVar[int]
    META_JSON_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    plan_fingerprint: str
    output_fingerprint: str
    rows: int
    steps: int
    grouped: bool
    meta_json: str
    checksums: _containers.ScalarMap[str, str]
    samples: int
    version: str
    newest_version: str
    def __init__(self, plan_fingerprint: _Optional[str] = ..., output_fingerprint: _Optional[str] = ..., rows: _Optional[int] = ..., steps: _Optional[int] = ..., grouped: bool = ..., meta_json: _Optional[str] = ..., checksums: _Optional[_Mapping[str, str]] = ..., samples: _Optional[int] = ..., version: _Optional[str] = ..., newest_version: _Optional[str] = ...) -> None: ...

class ColumnPage(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class TrainerReport(_message.Message):
    __slots__ = ("trainer", "pipeline", "name", "seconds", "wait_seconds", "receive_seconds", "batches", "samples")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    trainer: str
    pipeline: str
    name: str
    seconds: float
    wait_seconds: float
    receive_seconds: float
    batches: int
    samples: int
    def __init__(self, trainer: _Optional[str] = ..., pipeline: _Optional[str] = ..., name: _Optional[str] = ..., seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., receive_seconds: _Optional[float] = ..., batches: _Optional[int] = ..., samples: _Optional[int] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReloadRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...
