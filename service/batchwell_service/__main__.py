"""The `batchwell` command. A client-only install has it too, so it imports the service late."""

import atexit
import gc
import os
import signal
import sys

from batchwell.wire.pythons import why_no_service


def main() -> None:
    if reason := why_no_service():
        sys.exit(f"error: the batchwell command {reason}")
    # gRPC's own log lines would repeat errors that the commands explain better.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    atexit.register(gc.freeze)  # searching all modules for garbage would delay the end by 0.3 s
    if sys.argv[1:2] in (["serve"], ["worker"]) and hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: None)  # all is about to be read anyway
    try:
        from batchwell_service.cli import run

        run()
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: the batchwell command needs the service's packages ({error.name} is "
            "missing); install Batchwell with its [service] extra"
        )
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
