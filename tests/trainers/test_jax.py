import pytest

from tests.harness.processes import free_port
from tests.trainers.launching import EXAMPLES, loss_fell

pytestmark = pytest.mark.slow

_JOINING = """
import sys, jax
from batchwell._ranks import find_rank
alone = find_rank(None, None)  # must not start JAX, which could then join nobody
address = sys.argv[1]
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
print("ranks", alone, find_rank(None, None))
"""


def test_the_rank_comes_from_jax_distributed(launch):
    address = f"127.0.0.1:{free_port()}"
    runs = [launch("-c", _JOINING, address, str(rank), JAX_PLATFORMS="cpu") for rank in (0, 1)]
    for rank, run in enumerate(runs):
        assert f"ranks (0, 1) ({rank}, 2)" in run.finish().log


def test_the_example_learns_across_epochs_and_compiles_once(poses, launch):
    flags = ["--batch-size=5", "--steps=30"]
    variables = {"JAX_PLATFORMS": "cpu", "JAX_LOG_COMPILES": "1"}
    run = launch(EXAMPLES / "train_jax.py", *poses, *flags, **variables).finish()
    assert list(run.losses) == [(step // 4, step % 4 + 1) for step in range(30)]
    assert loss_fell(run.losses)
    assert run.log.count("Finished XLA compilation of jit(update)") == 1
