import pytest

from tests.harness.processes import wait_until
from tests.harness.toy import toy_entry, write_pipelines


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_pipelines(tmp_path_factory.mktemp("watched"), toy=toy_entry(100_000))


@pytest.fixture(scope="module")
def module_gateway(module_fleet, file):
    return module_fleet.gateway(file)


@pytest.fixture
def gateway(module_gateway):
    """With one worker process, and no trace of the last test's trainers."""
    wait_until(lambda: module_gateway.status()["verdict"]["bound"] == "idle")
    return module_gateway
