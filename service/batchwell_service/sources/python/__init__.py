"""Any object with `__len__` and `__getitem__`, such as a PyTorch Dataset."""
