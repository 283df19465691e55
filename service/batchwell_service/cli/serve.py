"""`batchwell serve` and `batchwell worker`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchwell.wire.errors import Error, InvalidInput
from batchwell_service.app import tuning
from batchwell_service.app.logs import set_up_logging
from batchwell_service.base.machine import usable_cores
from batchwell_service.base.sizes import bytes_in
from batchwell_service.cli import flags
from batchwell_service.cli.flags import flag

if TYPE_CHECKING:
    from batchwell_service.pipeline.catalog import Entries

_REDIS = "redis://, rediss:// or redis+cluster:// URL."


def serve(
    context: typer.Context,
    file: flags.File,
    workers: flags.Workers = None,
    gateways: Annotated[
        int, flag("gateways", "Gateway processes behind the two ports. Needs --redis.", min=1)
    ] = 1,
    redis: Annotated[str | None, flag("redis", f"{_REDIS} Default: the embedded broker.")] = None,
    grpc_port: Annotated[int, flag("grpc-port", "0 picks a free one.", min=0, max=65535)] = 50051,
    http_port: Annotated[int, flag("http-port", "0 picks a free one.", min=0, max=65535)] = 8080,
    host: Annotated[str, flag("host", "The address to listen on.")] = "127.0.0.1",
    cache_dir: flags.CacheDir = None,
    index_store: flags.IndexStore = None,
    budget: Annotated[str, flag("budget", "Bytes of batches held for all streams.")] = "512MiB",
    lease: Annotated[
        float, flag("lease", "Seconds of silence after which a worker loses its task.", min=1)
    ] = 2.5,
    token: flags.Token = None,
    tls_cert: Annotated[Path | None, flag("tls-cert", "PEM certificate, for both ports.")] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key.")] = None,
    allow_anonymous: Annotated[
        bool, flag("allow-anonymous", "Permit a host beyond loopback without a token.")
    ] = False,
    allow_hosts: Annotated[
        str, flag("allow-hosts", "Further names to answer to without a token, with commas.")
    ] = "",
    log_format: flags.LogFormat = "plain",
) -> None:
    """Run a gateway and its local workers."""
    set_up_logging(log_format)
    if workers == 0 and not redis:
        raise InvalidInput("with --workers 0 nobody would make batches; add --redis, or workers")
    if (most_bytes := bytes_in(budget)) is None:
        raise InvalidInput(f"--budget is {budget!r}; write a size such as 512MiB or 2GB")
    if most_bytes < gateways << 20:
        each = " for each of the --gateways" * (gateways > 1)
        raise InvalidInput(f"--budget is {budget}; give at least 1MiB{each}")
    if gateways > 1 and not redis:
        raise InvalidInput(
            "several --gateways share their work and their reloads through Redis; add --redis, "
            "which may run on this machine"
        )
    if gateways > 1 and sys.platform != "linux":
        raise InvalidInput("--gateways needs Linux; here, run one `serve` for each pair of ports")

    from batchwell_service.gateway.access import Access

    place = context.obj  # set in each of several gateway processes
    # A secret that was read from a file ends with a newline. A blank one is kept, to be refused.
    token = (token and (token.strip() or token)) or None
    shared = place.order.address if place else None
    access = Access(
        host, token, tls_cert, tls_key, allow_anonymous, allow_hosts, shared_address=shared
    )
    size = usable_cores() if workers is None else workers
    ports = grpc_port, http_port
    if place:
        size, ports = place.order.workers, (place.order.grpc_port, place.order.http_port)
    else:
        access.check()
    if gateways > 1 and not place:
        from batchwell_service.app.crew import lead

        lead(gateways, size, most_bytes, access, *ports)
        return
    store, entries = flags.store_address(index_store), _entries(file)

    import uvloop

    from batchwell_service.app.serve import serve as run

    tuning.tune_service_process()
    cache = flags.cache_folder(cache_dir)
    uvloop.run(
        run(file, entries, cache, size, redis, lease, most_bytes, access, *ports, store, place)
    )


def worker(
    file: flags.File,
    redis: Annotated[str, flag("redis", _REDIS)],
    workers: flags.Workers = None,
    cache_dir: flags.CacheDir = None,
    index_store: flags.IndexStore = None,
    probe_port: Annotated[
        int | None, flag("probe-port", "Answer /healthz and /readyz here.", min=0, max=65535)
    ] = None,
    probe_host: Annotated[str, flag("probe-host", "The address for --probe-port.")] = "127.0.0.1",
    log_format: flags.LogFormat = "plain",
) -> None:
    """Run workers alone, on any machine that sees the data."""
    set_up_logging(log_format)
    if workers == 0:
        raise InvalidInput("--workers is 0; give at least 1")
    store, entries = flags.store_address(index_store), _entries(file)

    import uvloop

    from batchwell_service.app.work import work
    from batchwell_service.gateway.access import Access

    probe_socket = None
    if probe_port is not None:
        access = Access(probe_host, host_flag="--probe-host")
        probe_socket = access.bind(probe_port, "--probe-port")
    tuning.tune_service_process()
    size = workers or usable_cores()
    uvloop.run(work(file, entries, flags.cache_folder(cache_dir), size, redis, probe_socket, store))


def _entries(file: Path) -> "Entries":
    """The user's modules are imported here, since some of them need the main thread."""
    from batchwell_service.pipeline import Blueprint
    from batchwell_service.pipeline.config import read_entries

    entries: dict[str, Blueprint | Error] = {}
    for name, entry in read_entries(file).items():
        try:
            entries[name] = entry if isinstance(entry, Error) else Blueprint(entry)
        except Error as error:
            entries[name] = error
    if all(isinstance(entry, Error) for entry in entries.values()):
        raise InvalidInput("\n".join(map(str, entries.values())))
    return entries
