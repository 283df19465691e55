"""Any object with `__len__` and `__getitem__`, such as a PyTorch Dataset."""

from batchwell_service.sources.python.source import PythonSource

__all__ = ["PythonSource"]
