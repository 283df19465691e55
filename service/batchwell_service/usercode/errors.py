"""Turns an exception in the user's code into an error that carries its traceback."""

import errno
import traceback
from collections.abc import Callable
from typing import Any

from batchwell.wire.errors import Error

_MAX_TRACEBACK = 16_000  # what is longer loses its start, since the cause stands at the end
_LASTING = {None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EINVAL}
_LASTING |= {errno.ENAMETOOLONG, errno.EPERM, errno.ELOOP, errno.EROFS}


def call(what: str, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Raises OSError for an outage, which is retried, and Error for all else."""
    try:
        return function(*args, **keywords)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        details = "".join(traceback.format_exception(type(error), error, theirs)).rstrip()
        kind = OSError if _is_outage(error) else Error
        raise kind(f"{what} failed:\n{details[-_MAX_TRACEBACK:]}") from None


def _is_outage(error: BaseException) -> bool:
    """Pillow reports a broken file as an OSError too, and waiting would not mend that."""
    if not isinstance(error, OSError):
        return False
    cause: BaseException | None = error
    for _ in range(8):  # HTTP clients wrap a socket's error several times
        if isinstance(cause, ConnectionError | TimeoutError):
            return True
        if isinstance(cause, OSError) and cause.errno not in _LASTING:
            return True
        cause = cause and (cause.__cause__ or cause.__context__)
    return False
