import collections

import numpy as np
import pytest

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from tests.harness.batches import coco_entry, digests, undisturbed
from tests.harness.image_sets import png, write_files
from tests.harness.tables import IMAGE, Served


@pytest.fixture
def sets(tmp_path):
    write_files(
        tmp_path / "pets",
        {f"{name}/{n}.png": png(n) for n, name in enumerate(["dog", "cat", "dog"])},
    )
    write_files(tmp_path / "flat", {f"{n}.png": png(10 + n) for n in range(2)})
    write_files(
        tmp_path,
        {
            "birds.csv": "file,label,text,score,source\nflat/0.png,emu,hi,5,zoo\n"
            "flat/1.png,cat,,1,web\n"
        },
    )
    write_files(tmp_path, {"numbered.csv": "file,label\nflat/0.png,1\n"})
    return tmp_path


def mix(*paths, weights=None, **options):
    sources = [{"type": "table" if "." in path else "folder", "path": path} for path in paths]
    for source, weight in zip(sources, weights or (), strict=False):
        source["weight"] = weight
    return {"type": "mix", "sources": sources, **options}


def test_sources_share_their_classes_and_lacking_fields_are_filled(sets):
    served = Served(sets, mix("pets", "birds.csv", "flat"))
    batch = served.batch()
    assert served.classes == ["cat", "dog", "emu"]
    assert batch["source"] == [0, 0, 0, 1, 1, 2, 2]
    assert batch["label"] == [0, 1, 1, 2, 0, -1, -1]
    assert batch["caption"] == ["", "", "", "hi", "", "", ""]
    assert batch["score"] == [None, None, None, 5, 1, None, None]
    assert batch["source_source"][3:6] == ["zoo", "web", None]
    forms = [
        {key: (type(value), getattr(value, "dtype", 0)) for key, value in each.items()}
        for each in served.batches(1)
    ]
    assert forms == [forms[0]] * 7 and forms[0]["source"] == (np.ndarray, np.int64)
    with Loader(served.file, "it", 1) as loader:
        for key in ("source", "label", "caption", "score", "path"):
            assert list(loader.column(key)) == batch[key]


def test_shares_are_exact_and_each_repeat_has_its_own_draws(sets):
    recipe = {"type": "image", "size": 8, "crop": "random_resized"}
    served = Served(sets, mix("pets", "flat", weights=[0.7, 0.3]), recipe, epoch_size=30)
    for batch in served.batches(epochs=2, shuffle=True):
        assert collections.Counter(batch["source"].tolist()) == {0: 21, 1: 9}
        assert len({image.tobytes() for image in batch["image"]}) == 30
    assert served.batch(options={"augment": False})["index"] == [0, 1, 2, 3, 4]


def test_a_cache_and_the_gateways_checksums_keep_the_sources_apart(sets):
    write_files(sets / "other", {f"{n}.png": png(20 + n) for n in range(2)})
    served = Served(sets, mix("flat", "other"), cache="4MB")
    with Loader(served.file, "it", 4, workers=1) as loader:
        assert digests(loader) + digests(loader) == digests(
            undisturbed(served.file, "it", 4, epochs=2)
        )


def test_numbered_classes_join_named_ones_only_through_a_list(sets):
    with pytest.raises(InvalidInput, match=r"sources\[1\] numbers its classes"):
        Served(sets, mix("pets", "numbered.csv"))
    assert Served(sets, mix("pets", "numbered.csv", classes=["dog", "cat"])).batch()["label"] == [
        1,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("source", "entry", "message"),
    [
        (mix("pets", "flat", weights=[1]), {}, r"sources\[1\] has no weight"),
        (mix("pets", "flat", weights=[1, 0]), {}, "write a number above 0"),
        (mix("pets", "flat", weights=[99, 1]), {}, "set epoch_size to 100 or more"),
        (mix("pets", "birds.csv", weights=[1, 1]), {"where": "score > 0"}, "OR source = 0"),
        (mix("flat", "numbered.csv", classes=["cat"]), {}, r"sources\[1\] has the label 1"),
        (mix("pets", "gone"), {}, r"sources\[1\]: .*gone does not exist"),
        ({"type": "mix", "sources": [mix("pets")]}, {}, "a mix in a mix"),
        (
            {"type": "mix", "sources": [{"type": "folder", "paht": "."}]},
            {},
            r"sources\[0\]: unknown key",
        ),
    ],
)
def test_a_wrong_mix_is_refused(sets, source, entry, message):
    with pytest.raises(InvalidInput, match=message):
        Served(sets, source, **entry)


def test_tables_mix_as_rows(sets):
    write_files(sets, {"more.csv": "score,extra\n7,1\n"})
    batch = Served(sets, mix("birds.csv", "more.csv"), None).batch()
    assert (batch["score"], batch["extra"], batch["label"]) == (
        [5, 1, 7],
        [None, None, 1],
        [1, 0, -1],
    )


def test_two_datasets_and_a_folder_mix(project):
    code = (
        "import numpy as np\n"
        "def make(level, count):\n"
        "    return [{'image': np.full((8, 8, 3), level, 'uint8'), 'level': level}] * count\n"
    )
    project.write("levels.py", code)
    write_files(project.folder, {"flat/a.png": png()})
    datasets = [
        {"type": "python", "factory": "levels:make", "args": {"level": n, "count": n}}
        for n in (1, 2)
    ]
    source = {"type": "mix", "sources": [*datasets, {"type": "folder", "path": "flat"}]}
    batch = Served(project.folder, source, IMAGE).batch(normalize=False)
    assert (batch["level"], batch["image"][:3, 0, 0, 0].tolist()) == ([1, 2, 2, None], [1, 2, 2])


@pytest.mark.parametrize("recipe", ["openpose", "topdown"])
def test_pose_sets_mix(tmp_path, figures, recipe):
    coco, settings = coco_entry(figures)["source"], {"type": recipe, "augment": False, "size": 64}
    alone = Served(tmp_path / "a", coco, settings).batch()
    twice = Served(tmp_path, {"type": "mix", "sources": [coco, coco]}, settings).batch()
    for key in (
        "image",
        "heatmaps",
        "image_id",
        *(["ignore_mask"] if recipe == "openpose" else []),
    ):
        assert np.array_equal(np.concatenate([alone[key]] * 2), twice[key]), key
    assert twice["source"] == [0] * len(alone["index"]) + [1] * len(alone["index"])


@pytest.mark.parametrize(
    ("other", "renamed"), [("level", "source_source"), ("source_source", "source_source_source")]
)
def test_ragged_names_a_datasets_own_source_field_and_not_the_mixs(project, other, renamed):
    project.dataset(f"return {{'source': np.full(2, index), {other!r}: index}}", length=2)
    dataset = {"type": "python", "factory": "mine:Data", "ragged": ["source"]}
    (batch,) = Served(project.folder, {"type": "mix", "sources": [dataset] * 2}, None).batches()
    assert (batch["source"].tolist(), batch[other].tolist()) == ([0, 0, 1, 1], [0, 1, 0, 1])
    assert isinstance(batch[renamed], list)
    assert [each.tolist() for each in batch[renamed]] == [[0, 0], [1, 1]] * 2
