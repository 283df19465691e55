"""What a worker process inherits from its supervisor."""

import pytest

from batchwell import Loader
from tests.harness.batches import coco_entry
from tests.harness.toy import write_pipelines

SPY = """
import os

def is_passed_on(number):
    try:
        return os.get_inheritable(number)
    except OSError:
        return False

def count(sample, rng):
    return sample | {"passed_on": sum(map(is_passed_on, range(3, 500)))}
"""


@pytest.mark.fresh_interpreters
def test_programs_that_a_transform_starts_get_no_descriptor(tmp_path, figures):
    (tmp_path / "descriptor_count.py").write_text(SPY)
    entry = coco_entry(figures) | {"cache": "4MB", "transforms": ["descriptor_count:count"]}
    with Loader(write_pipelines(tmp_path, p=entry), "p", 2, workers=1) as loader:
        assert next(iter(loader))["passed_on"].tolist() == [0, 0]
