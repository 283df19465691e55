import json
import re

import pytest
import yaml

from tests.harness.batches import open_pipeline
from tests.harness.image_sets import jpeg, tar_bytes, write_files
from tests.harness.processes import ROOT
from tests.harness.tables import hugging_face, write_table
from tests.harness.toy import write_pipelines

BLOCKS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.DOTALL)
ENTRIES = {
    name: entry for block in BLOCKS for name, entry in yaml.safe_load(block)["pipelines"].items()
}
EXPECTED = {  # rows, and classes
    "train": (2, ["n01", "n02"]),
    "val": (1, ["n01", "n02"]),
    "dogs": (2, ["boston_bull", "dingo"]),
    "food": (2, ["pie", "cake"]),
    "saved": (1, ["pie", "cake"]),
    "lora": (11, ["owl", "red fox"]),
    "shards": (1, []),
    "rows": (1, []),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    root, photo = tmp_path_factory.mktemp("layouts"), jpeg(0, 300, 300)
    names = ["imagenet/train/n01/a.JPEG", "imagenet/train/n02/b.JPEG", "imagenet/val/n02/c.JPEG"]
    names += [
        "dogs/train/000bec.jpg",
        "dogs/train/001513.jpg",
        "img/10_red fox/a.png",
        "img/1_owl/b.png",
    ]
    members = {
        "0.jpg": photo,
        "0.txt": "a",
        "0.json": json.dumps({"width": 300}),
        "1.jpg": jpeg(),
        "1.json": '{"width": 48}',
    }
    write_files(root, dict.fromkeys(names, photo) | {"shards/00000.tar": tar_bytes(members)})
    write_files(root, {"dogs/labels.csv": "id,breed\n000bec,boston_bull\n001513,dingo\n"})
    for training, other in (
        (
            "food101/data/train-00000-of-00001.parquet",
            "food101/data/validation-00000-of-00001.parquet",
        ),
        ("saved/train/data-00000-of-00001.arrow", "saved/test/data-00000-of-00001.arrow"),
    ):
        write_table(root / training, hugging_face([photo] * 2, [0, 1], ["pie", "cake"]))
        write_table(root / other, hugging_face([photo], [1], ["pie", "cake"]))
    columns = {
        "jpg": [photo, None],
        "caption": ["a", "b"],
        "status": ["success", "failed_to_download"],
    }
    write_table(root / "rows/00000.parquet", columns)
    return write_pipelines(root, **ENTRIES)


@pytest.mark.parametrize("name", ENTRIES)
def test_each_entry_of_the_page_reads_its_layout(file, name):
    pipeline = open_pipeline(file, name)
    assert (len(pipeline.default), pipeline.meta(pipeline.default)["classes"]) == EXPECTED[name]
