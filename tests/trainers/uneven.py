"""A recipe whose epochs differ in length, as those of buckets with `p_random_ratio` do."""

import numpy as np

from batchwell_service.data.plan import Grouping
from batchwell_service.data.selection import Selection
from tests.harness.toy import Toy

LENGTHS = (3, 4, 2, 4)  # for 8 rows in batches of 4


class Uneven(Toy):
    def __init__(self, options, source):
        super().__init__(options, source)
        rows = np.arange(len(source))
        grouping = Grouping(regroup=lambda rows, size, seed, epoch: rows % LENGTHS[epoch % 4])
        self.selection = Selection(rows, rows % 4, grouping=grouping)
