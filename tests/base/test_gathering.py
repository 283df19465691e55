from hypothesis import given
from hypothesis import strategies as st

from batchwell_service.base.gathering import write_all


@given(st.lists(st.binary(max_size=9)), st.integers(1, 20))
def test_short_writes_lose_and_repeat_nothing(parts, most):
    written = []

    def write(some):
        written.append(b"".join(some)[:most])
        return len(written[-1])

    write_all(parts, write)
    assert b"".join(written) == b"".join(parts)
