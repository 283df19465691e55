"""The collector runs on any thread, whatever locks that thread holds or keeps others waiting in."""

import gc
import inspect
import threading

import pytest

import batchwell
from batchwell import Loader
from tests.harness.processes import wait_until


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("dropped", ["pass", "loader"])
def test_a_collection_does_not_wait_for_a_feed(toys, no_collections, dropped):
    loader = Loader(toys.http, "toy", 4)
    batches = iter(loader)
    next(batches) if dropped == "pass" else list(batches)
    (feed,) = loader._session._feeds
    cycle = [batches if dropped == "pass" else loader]
    cycle.append(cycle)
    kept = loader if dropped == "pass" else None
    del loader, batches, cycle
    with feed._changed:  # as a thread does that waits for a lock which the collecting one holds
        collecting = threading.Thread(target=gc.collect, args=(0,))
        collecting.start()
        collecting.join(10)
        assert not collecting.is_alive()
    wait_until(lambda: not any(it.is_alive() for it in feed._threads), "the feed to end", 10)
    assert feed.connection.closed.wait(0 if kept else 10) == (not kept)


def test_a_pass_that_fails_leaves_no_call_for_the_collector_to_close(toys, no_collections):
    """That would take the lock of the connection pool, which any request holds for a moment."""
    with Loader(toys.http, "toy", 4, shuffle=False, options={"faults": {"5": "raise"}}) as loader:
        with pytest.raises(batchwell.Error) as caught:
            list(loader)
        young = filter(inspect.isgenerator, gc.get_objects(0))
        assert not [it for it in young if it.__qualname__ == "HttpCall.frames" and it.gi_frame]
        assert "a bug in the recipe" in str(caught.value)


def test_a_loader_that_the_collector_closes_on_its_prefetching_thread_is_closed(toys):
    """As happens to a `with` block in a generator that was left in a cycle."""

    class Closing(Loader):
        def _make_finisher(self):
            return finish

    def finish(envelope):
        connections.append(loader._session.connection)
        loader.close()

    finish.normalizes_while_decoding = False
    loader, connections = Closing(toys.http, "toy", 4), []
    with pytest.raises(batchwell.Error, match="closed during this pass"):
        list(loader)
    assert connections[0].closed.wait(10)
