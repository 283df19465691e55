import pytest

from tests.harness.captions import precomp_entry
from tests.harness.toy import write_pipelines


@pytest.fixture
def pipeline_file(tmp_path):
    """Writes a file beside the data in `tmp_path`, with one pipeline, "it"."""
    return lambda source=(), **recipe: write_pipelines(tmp_path, it=precomp_entry(source, **recipe))
