"""A source of any length that reads nothing, so that only its rows' order has a cost."""

from tests.harness.toy import Count


class RowNumbers(Count):
    def __getitem__(self, item: int) -> int:
        return item
