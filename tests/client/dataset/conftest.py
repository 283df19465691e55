import pytest


@pytest.fixture(autouse=True)
def any_number_of_workers(monkeypatch):
    """torch warns of more workers than cores."""
    monkeypatch.setattr("torch.utils.data.DataLoader.check_worker_number_rationality", lambda _: 0)
