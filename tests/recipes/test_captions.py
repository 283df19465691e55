"""What a trainer gets from the captions recipe."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from batchwell.torch import DataLoader
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.captions import some_captions, write_precomp

FOUR = ("features", "tokens", "lengths", "index")


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")  # the original's
def test_batches_equal_the_originals(tmp_path, pipeline_file, data, reference):
    pytest.importorskip("nltk")
    vocabulary = shutil.copy(data / "captions/vocab/f30k_precomp_vocab.json", tmp_path)
    captions = (data / "captions/f30k_precomp/test_caps.txt").read_text().splitlines()
    # The original runs here without nltk's sentence splitter, so only whole sentences compare.
    captions = [caption for caption in captions if "." not in caption[:-1]][:1030]
    write_precomp(tmp_path, captions, np.random.default_rng(0).random((206, 4, 8)), "test")
    ids = json.loads((tmp_path / vocabulary).read_text())["word2idx"]
    original = reference.precomp_captions()
    dataset = original.PrecompDataset(str(tmp_path), "test", lambda w: ids.get(w, ids["<unk>"]))
    theirs = torch.utils.data.DataLoader(dataset, 100, collate_fn=original.collate_fn)

    file = pipeline_file({"split": "test"}, vocab=str(vocabulary))
    with DataLoader(file, "it", 100, shuffle=False, columns=FOUR, workers=1) as ours:
        assert (len(ours), len(ours.dataset)) == (len(theirs), len(dataset))
        for _ in range(2):  # evaluation reads a loader twice
            for mine, expected in zip(ours, theirs, strict=True):
                torch.testing.assert_close(mine[:3], expected[:3], rtol=0, atol=0)
                assert tuple(mine[3].tolist()) == expected[3]


def test_rows_are_sorted_stably_and_longest_first(tmp_path, pipeline_file):
    features = write_precomp(tmp_path, ["a", "a dog", "it", "a cat runs", "a cat"], 5)
    (batch,) = undisturbed(pipeline_file(), "it", 5, shuffle=False)
    assert batch["index"].tolist() == batch["image_index"].tolist() == [3, 1, 4, 0, 2]
    assert batch["lengths"].tolist() == [5, 4, 4, 3, 3]
    assert np.array_equal(batch["features"], features[[3, 1, 4, 0, 2]])


def test_repeats_stay_marked_through_the_sort(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(5), 5)
    counted = []
    for rank in range(2):
        (batch,) = undisturbed(pipeline_file(), "it", 4, rank=rank, world_size=2)
        counted += batch["index"][batch["valid"]].tolist()
    assert sorted(counted) == [0, 1, 2, 3, 4]


def test_lengths_stay_on_the_cpu_and_info_follows_the_sort(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(6), 6)
    settings = {"shuffle": False, "device": "meta", "with_info": True, "workers": 1}
    with DataLoader(pipeline_file(), "it", 6, **settings) as loader:
        ((batch, info),) = loader
    assert {key for key, value in batch.items() if value.device.type == "cpu"} == {"lengths"}
    assert batch["lengths"].tolist() == [10, 9, 8, 7, 6, 6]
    assert info.index.tolist() == [2, 4, 1, 3, 0, 5]


def test_length_groups_save_the_padding_that_they_report(tmp_path, pipeline_file):
    lengths = np.random.default_rng(0).integers(1, 30, 600)
    write_precomp(tmp_path, ["dog " * length for length in lengths], 120)
    padding = {}
    for groups in (1, 6):
        file = pipeline_file(length_groups=groups)
        batches = list(undisturbed(file, "it", 16))
        assert sorted(np.concatenate([each["index"] for each in batches])) == list(range(600))
        padding[groups] = sum(int((each["tokens"] == 0).sum()) for each in batches) / 600
    assert padding[6] < padding[1] / 4
    line = open_pipeline(file, "it").default.report(16, 1)[-1]
    saved = 100 * (1 - padding[6] / padding[1])
    expected = [f"{padding[6]:.1f}", "6", f"{padding[1]:.1f}", f"{saved:.0f}"]
    assert re.findall(r"[\d.]+", line) == expected
