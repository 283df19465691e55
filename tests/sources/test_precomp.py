"""Reading features and captions."""

import json
import mmap
import os

import numpy as np
import pytest

from batchwell.wire.errors import Changed, InvalidInput
from tests.harness.batches import digests, open_pipeline, undisturbed
from tests.harness.captions import IDS, some_captions, write_precomp

CLEAN = "".join(f"{caption}\n" for caption in some_captions(10))


def whole(file):
    """All rows as one batch, in the file's order."""
    (batch,) = undisturbed(file, "it", 10_000, shuffle=False)
    return {key: values[np.argsort(batch["index"])] for key, values in batch.items()}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.rstrip().encode(),
        (CLEAN + "\n \r\n").encode(),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "no final newline", "blank lines", "joined files"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, pipeline_file, saved):
    write_precomp(tmp_path, CLEAN.encode(), 10, "clean")
    write_precomp(tmp_path, saved, 10, "saved")
    results = []
    for split in ("clean", "saved"):
        file = pipeline_file({"split": split})
        plan = open_pipeline(file, "it").default.plan_fingerprint
        results.append((plan, digests(undisturbed(file, "it", 4))))
    assert results[0] == results[1]


def test_a_windows_quote_is_found_at_the_scan(tmp_path, pipeline_file):
    write_precomp(tmp_path, b"A dog.\nA cat.\nA dog\x92s cat.\n", 3)
    with pytest.raises(InvalidInput, match=r"train_caps.txt, line 3: byte 0x92.*'encoding'"):
        open_pipeline(pipeline_file(), "it")
    source = open_pipeline(pipeline_file({"encoding": "cp1252"}), "it").source
    assert source.read_item(2)["caption"] == "A dog\u2019s cat."


@pytest.mark.parametrize(("rows", "each"), [(10, 1), (2, 5), (5, 2), (1, 10)])
def test_captions_pair_with_their_images(tmp_path, pipeline_file, rows, each):
    features = write_precomp(tmp_path, (CLEAN + "\n").encode(), rows)
    batch = whole(pipeline_file())
    assert batch["image_index"].tolist() == [number // each for number in range(10)]
    assert np.array_equal(batch["features"], np.repeat(features, each, axis=0))


@pytest.mark.parametrize(("captions", "rows"), [(10, 3), (5, 10), (0, 2)])
def test_counts_that_do_not_divide_are_refused(tmp_path, pipeline_file, captions, rows):
    write_precomp(tmp_path, some_captions(captions), rows)
    with pytest.raises(InvalidInput, match=f"has {captions} captions and .* has {rows} rows"):
        open_pipeline(pipeline_file(), "it")


def test_only_a_line_feed_ends_a_caption(tmp_path, pipeline_file):
    write_precomp(tmp_path, ["a\u2028dog", "a\x85cat", "a\x0c\rdog", "", "it"], 5)
    assert whole(pipeline_file())["lengths"].tolist() == [4, 4, 4, 2, 3]
    assert "1 blank lines" in open_pipeline(pipeline_file(), "it").notices()[0]


@pytest.mark.parametrize(
    ("count", "source", "rows"),
    [
        (5010, {"split": "dev"}, 5000),
        (10, {"split": "dev"}, 10),
        (5010, {"split": "dev", "max_captions": 0}, 5010),
        (5010, {"split": 2017}, 5010),
        (20, {"split": "testall", "max_captions": 7}, 7),
    ],
)
def test_only_dev_is_capped_by_default(tmp_path, pipeline_file, count, source, rows):
    write_precomp(tmp_path, some_captions(count), count // 5, source["split"])
    assert whole(pipeline_file(source))["image_index"].tolist() == [n // 5 for n in range(rows)]


@pytest.mark.parametrize("shape", [(), (7,), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize("stored", ["<f2", ">f4", "<f8", "u1", "<i8", "?"])
def test_any_shape_and_dtype(tmp_path, pipeline_file, shape, stored):
    values = np.random.default_rng(0).uniform(0, 200, (3, *shape)).astype(stored)
    write_precomp(tmp_path, some_captions(3), np.asfortranarray(values) if shape[2:] else values)
    for option, dtype in (("float32",) * 2, ("float16",) * 2, ("stored", values.dtype.name)):
        features = whole(pipeline_file(dtype=option))["features"]
        assert features.dtype == dtype
        assert np.array_equal(features, values.astype(dtype))


def test_float16_rounds_as_numpy_does(tmp_path, pipeline_file):
    values = np.random.default_rng(0).integers(0, 2**32, (1, 200_003), np.uint32).view(np.float32)
    values[~(np.abs(values) < 65504)] = -0.0
    ties = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    values[0, : len(ties) - 1] = (ties[:-1] + ties[1:]) / 2
    write_precomp(tmp_path, ["a"], values)
    assert np.array_equal(whole(pipeline_file(dtype="float16"))["features"], values.astype("f2"))


def test_float16_never_turns_a_number_into_infinity(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(2), np.array([[1.0] * 64, [1e6] * 64], np.float32))
    with pytest.raises(InvalidInput, match="image 1 are too large for float16"):
        whole(pipeline_file(dtype="float16"))


def test_features_are_mapped_and_a_rewrite_is_noticed(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(4), 4)
    source = open_pipeline(pipeline_file(), "it").source
    owner = source.read_item(1)["features"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)
    write_precomp(tmp_path, some_captions(4), 2)
    with pytest.raises(Changed, match=r"train_ims\.npy has changed"):
        source.read_item(3)


def test_other_features_for_the_same_captions_share_checkpoints_but_no_batches(
    tmp_path, pipeline_file
):
    variants = []
    for fill in (1.0, 2.0):
        write_precomp(tmp_path, some_captions(4), np.full((4, 8), fill))
        os.utime(tmp_path / "train_ims.npy", (fill, fill))  # the clock may not have ticked
        variants.append(open_pipeline(pipeline_file(), "it"))
    assert variants[0].queue != variants[1].queue
    assert variants[0].default.plan_fingerprint == variants[1].default.plan_fingerprint


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-8]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: np.save(path, np.array([{}, {}])), "no plain array"),
        (lambda path: np.save(path, np.array(["a", "b"])), "must hold real numbers"),
        (lambda path: np.save(path, np.zeros((0, 4))), "one row an image"),
        (lambda path: path.unlink(), "does not exist"),
    ],
)
def test_unusable_features_are_refused(tmp_path, pipeline_file, spoil, message):
    write_precomp(tmp_path, some_captions(2), 2)
    spoil(tmp_path / "train_ims.npy")
    with pytest.raises(InvalidInput, match=rf"train_ims\.npy.*{message}"):
        open_pipeline(pipeline_file(), "it")


def test_a_wrong_split_names_the_nearest(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(2), 2, "testall")
    with pytest.raises(InvalidInput, match="did you mean 'testall'"):
        open_pipeline(pipeline_file({"split": "test"}), "it")


def test_the_identity_that_checkpoints_hold_never_changes(tmp_path, pipeline_file):
    write_precomp(tmp_path, some_captions(10), 2)
    pipeline = open_pipeline(pipeline_file(length_groups=2), "it")
    assert pipeline.source.index.identity == "64f5518b08371eb1bd8797d6894a0c71"
    assert pipeline.default.plan_fingerprint == "73dfc195d4bb52f6f97d0f2a51dbbb53"


@pytest.mark.parametrize("word", ["caf\u00e9", "cafe\u0301"])
def test_an_accent_is_the_same_word_in_either_form(tmp_path, pipeline_file, word):
    write_precomp(tmp_path, ["Caf\u00e9", "Cafe\u0301"], 2)
    (tmp_path / "vocab.json").write_text(json.dumps(IDS | {word: 50}))
    assert whole(pipeline_file())["tokens"].tolist() == [[1, 50, 2]] * 2


def test_a_vocabularys_ids_are_whole_numbers_in_any_form(tmp_path, pipeline_file):
    write_precomp(tmp_path, ["a dog"], 1)
    (tmp_path / "vocab.json").write_text(json.dumps(IDS | {"a": 4.0, "dog": "5"}))
    assert whole(pipeline_file())["tokens"].tolist() == [[1, 4, 5, 2]]
    (tmp_path / "vocab.json").write_text(json.dumps(IDS | {"dog": 5.5}))
    with pytest.raises(InvalidInput, match=r"gives 'dog' the value 5\.5"):
        whole(pipeline_file())
