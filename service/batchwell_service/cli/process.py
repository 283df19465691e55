"""One gateway process of `serve --gateways`. It reads its parent's command line again."""

import atexit
import gc
import os
import sys

from batchwell.wire.errors import Error
from batchwell_service.base.processes import join_parent, pack, receive
from batchwell_service.cli import app
from batchwell_service.gateway.crew_messages import Failed, Order, Place


def main() -> None:
    channel = join_parent()
    for standard, lent in enumerate(map(int, sys.argv[3:]), 1):
        os.dup2(lent, standard)
    order, _ = receive(channel, Order)
    sys.argv[1:] = order.arguments
    atexit.register(gc.freeze)  # searching all modules for garbage would delay the end
    try:
        app(prog_name="batchwell", standalone_mode=False, obj=Place(order, channel))
    except Error as error:  # the parent says it once for all
        channel.setblocking(True)
        channel.sendall(pack(Failed(str(error).encode(errors="backslashreplace").decode())))
        sys.exit(1)


if __name__ == "__main__":
    main()
