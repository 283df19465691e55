"""Streams training batches from Batchwell workers to a trainer."""

import os

# gRPC's fork handlers corrupt live streams when, say, a torch DataLoader forks beside one.
# gRPC reads this once, so it is set before anything here can import it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from batchwell._loader import Loader
from batchwell._transport import gateway_reload, gateway_status
from batchwell._version import __version__
from batchwell.wire.errors import BadSample, BadSampleWarning, Error

__all__ = [
    "BadSample",
    "BadSampleWarning",
    "Error",
    "Loader",
    "__version__",
    "gateway_reload",
    "gateway_status",
]
