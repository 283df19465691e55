"""Tells whether code runs inside the `for` loop that a pass feeds.

Nothing else shows whether an open iterator is the one that trains, or one that was given up.
"""

import dis
import inspect
import traceback
from types import CodeType

Calls = list[tuple[CodeType, int]]  # each function under way, with the offset that it is at


def calls_now() -> Calls:
    frames = traceback.walk_stack(inspect.currentframe())
    return [(frame.f_code, frame.f_lasti) for frame, _ in frames]


def is_inside_loop_of(asking: Calls) -> bool:
    """Whether a loop was taking its next item in these calls, and its body is running now."""
    for code, now in calls_now():
        for then in (offset for other, offset in asking if other is code and offset < now):
            rest = (each for each in dis.get_instructions(code) if each.offset >= then)
            step = next(each for each in rest if each.opname != "EXTENDED_ARG")
            if step.opname == "FOR_ITER" and now < step.argval:
                return True
    return False
