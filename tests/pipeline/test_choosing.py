import collections
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwell import Loader
from batchwell.wire.errors import InvalidInput
from batchwell.wire.messages import Request
from batchwell_service.gateway.requests import resolve
from batchwell_service.pipeline import census
from tests.harness.batches import coco_entry, digests, open_pipeline
from tests.harness.image_sets import png, write_files
from tests.harness.processes import run_batchwell, wait_until
from tests.harness.tables import Served, hugging_face, write_table
from tests.harness.toy import write_pipelines

HALVES = {"train": 0.5, "val": 0.5}
BIRDS = {"type": "table", "path": "birds.csv", "images": "photos", "label_field": "species"}
BUCKETS = {"type": "buckets", "buckets": [[8, 16], [16, 8]]}


def write_birds(folder, count=40):
    """Every fourth is an owl, and every third is upright."""
    write_files(
        folder / "photos",
        {f"{n}.png": png(n, *((24, 12) if n % 3 else (12, 24))) for n in range(count)},
    )
    rows = (
        f"{n}.png,{'emu' if n % 4 else 'owl'},{n % 5 or ''},s{n % 7},{n}\n" for n in range(count)
    )
    return write_files(folder, {"birds.csv": "file,species,Quality,site,n\n" + "".join(rows)})


@pytest.fixture(scope="module")
def birds(tmp_path_factory):
    return write_birds(tmp_path_factory.mktemp("birds"))


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("quality >= 3 AND species <> 'owl'", lambda n: n % 5 >= 3 and n % 4),
        ("quality IS NULL OR site IN ('s1', 's2')", lambda n: n % 5 == 0 or n % 7 in (1, 2)),
        ("height > width", lambda n: n % 3 == 0),
        ("label = 1", lambda n: n % 4 == 0),
        ("label = 'owl'", lambda n: n % 4 == 0),
        ("class LIKE 'o%' AND regexp_matches(path, '^1') -- a comment", lambda n: n in (12, 16)),
        ("true", lambda n: True),
    ],
)
def test_where_keeps_the_rows_that_meet_it_and_numbers_them_anew(birds, where, kept):
    batch = Served(birds, BIRDS, where=where).batch()
    assert batch["n"] == [n for n in range(40) if kept(n)]
    assert batch["index"] == list(range(len(batch["n"])))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"where": "qualty > 1"}, "unknown column 'qualty'; did you mean 'Quality'"),
        ({"where": 'species = "owl"'}, "single quotes"),
        ({"where": "quality > 9"}, "leaves none of the source's 40 items"),
        ({"where": "quality >"}, "no SQL condition"),
        ({"where": "quality"}, "not true or false"),
        ({"where": "site > 3"}, "cannot be evaluated"),
        ({"where": "random() < 0.5"}, r"calls random\(\)"),
        ({"where": "year(now()) > 1"}, r"calls now\(\)"),
        ({"where": "n IN (SELECT n FROM 'birds.csv')"}, "only at one row's columns"),
        ({"where": "count(*) > 1"}, "only at one row's columns"),
        ({"where": "current_date > '2020-01-01'"}, "unknown column 'current_date'"),
        ({"where": "true; SELECT 1"}, "only at one row's columns"),
        ({"splits": {"train": 90, "val": 10}}, "add up to 100"),
        ({"split_by": "site"}, "split_by needs splits"),
        ({"splits": HALVES, "split_by": "sight"}, "'split_by' names the unknown column"),
        ({"balance": "quality"}, "8 items have no value in 'quality'"),
        ({"epoch_size": 0}, "epoch_size is 0"),
    ],
)
def test_a_wrong_choice_is_refused(birds, entry, message):
    with pytest.raises(InvalidInput, match=message):
        Served(birds, BIRDS, **entry)


def test_a_trainer_cannot_choose_and_must_name_a_split(birds):
    served = Served(birds, BIRDS, splits={"train": 0.999999, "val": 0.000001})
    for arguments, message in (
        ({}, "has splits; pass split='train' or split='val'"),
        ({"split": "valid"}, "did you mean 'val'"),
        ({"split": "val"}, "the split 'val' has no rows"),
        ({"split": "train", "options": {"where": "true"}}, "a trainer cannot set 'where'"),
    ):
        with pytest.raises(InvalidInput, match=message):
            served.batch(**arguments)
    with pytest.raises(InvalidInput, match="has no splits"):
        Served(birds, BIRDS).batch(split="val")


def test_where_sees_the_sizes_of_pictures_inside_parquet_and_a_folders_fields(tmp_path):
    write_table(tmp_path / "a.parquet", hugging_face([png(0, 9, 5), png(0, 5, 9)]))
    assert Served(tmp_path, {"type": "table", "path": "a.parquet"}, where="width = 5").batch()[
        "path"
    ] == ["1.jpg"]
    write_files(
        tmp_path,
        {
            "set/a.png": png(),
            "set/b.png": png(),
            "set/metadata.csv": "file_name,score\na.png,1\nb.png,2\n",
        },
    )
    assert Served(tmp_path, {"type": "folder", "path": "set"}, where="score > 1").batch()[
        "path"
    ] == ["b.png"]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("label = '002'", [1]),
        ("label = 2", [2]),
        ("label IN ('001', '007') AND n < 2", [0]),
        ("x > 1", [0, 2]),
    ],
)
def test_text_means_a_classs_name_and_nan_is_missing(tmp_path, where, kept):
    write_files(tmp_path, {"a.csv": "n,label,x\n0,001,1.5\n1,002,NaN\n2,007,9\n"})
    assert (
        Served(tmp_path, {"type": "table", "path": "a.csv"}, None, where=where).batch()["n"] == kept
    )


def test_classes_and_where_together_give_compact_labels(birds):
    served = Served(birds, BIRDS | {"classes": ["owl"]}, where="species = 'owl'")
    assert (served.classes, served.batch()["label"]) == (["owl"], [0] * 10)


def split_of(served, key="path"):
    return {name: s for s in HALVES for name in served.batch(split=s)[key]}


def test_a_pictures_split_depends_on_its_name_alone(tmp_path):
    few = split_of(Served(write_birds(tmp_path, 12), BIRDS, splits=HALVES))
    assert [n for n in range(12) if few[f"{n}.png"] == "val"] == [
        0,
        3,
        4,
        5,
        7,
        10,
    ]  # never edit these
    write_birds(tmp_path)
    folder = {"type": "folder", "path": "photos", "repeats": 2}
    for source in (BIRDS, folder, {"type": "mix", "sources": [folder, BIRDS]}):
        served = Served(
            tmp_path, source, splits=dict(reversed(HALVES.items())), where="path <> '39.png'"
        )
        assert few.items() <= split_of(served).items() and len(split_of(served)) == 39
        assert not set(served.batch(split="train")["path"]) & set(served.batch(split="val")["path"])


def test_a_group_stays_together_and_shares_are_kept(tmp_path):
    write_table(tmp_path / "a.parquet", {"site": np.arange(20_000) // 2})
    source, shares = (
        {"type": "table", "path": "a.parquet"},
        {"train": 0.8, "val": 0.15, "test": 0.05},
    )
    for split_by in ("site", None):
        pipeline = Served(tmp_path, source, None, splits=shares, split_by=split_by).pipeline
        parts = {name: pipeline.variant_for({}, name).selection.items for name in shares}
        assert sorted(np.concatenate(list(parts.values()))) == list(range(20_000))
        assert all(abs(len(parts[name]) / 20_000 - shares[name]) < 0.015 for name in shares)
        assert (len(set(parts["val"] // 2) & set(parts["train"] // 2)) == 0) == bool(split_by)


def test_all_people_of_a_photo_stay_together(tmp_path, figures):
    source, recipe = (
        coco_entry(figures)["source"],
        {"type": "topdown", "augment": False, "size": 32},
    )
    whole = Served(tmp_path / "a", source, recipe).batch()
    served = Served(tmp_path, source, recipe, splits=HALVES)
    train, val = (served.batch(split=name) for name in HALVES)
    assert not set(train["image_id"]) & set(val["image_id"])
    assert sorted(train["annotation_id"] + val["annotation_id"]) == sorted(whole["annotation_id"])
    places = [whole["annotation_id"].index(each) for each in val["annotation_id"]]
    assert np.array_equal(val["image"], whole["image"][places])


def test_a_bad_samples_stand_in_is_of_its_own_split(tmp_path):
    write_files(write_birds(tmp_path), {f"photos/{n}.png": b"junk" for n in range(0, 40, 2)})
    served = Served(tmp_path, BIRDS, splits=HALVES)
    assert not set(served.batch(split="train")["path"]) & set(served.batch(split="val")["path"])


def test_balance_gives_equal_shares_but_not_to_validation(birds):
    served = Served(birds, BIRDS, balance="label")
    assert collections.Counter(served.batch(shuffle=True)["label"]) == {0: 20, 1: 20}
    assert served.batch(options={"augment": False})["n"] == list(range(40))
    assert collections.Counter(served.batch(subset_first=6)["label"]) == {0: 3, 1: 3}


choices = st.fixed_dictionaries(
    {},
    optional={
        "where": st.just("site <> 's3' OR source = 1"),
        "splits": st.just(HALVES),
        "balance": st.just("label"),
        "epoch_size": st.sampled_from([17, 96]),
    },
)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(
    choices,
    st.sampled_from([BUCKETS, {"type": "image", "size": 8}]),
    st.permutations([1, 2, 4]),
    st.data(),
)
def test_any_choice_resumes_on_other_ranks_in_mid_epoch(birds, entry, recipe, worlds, data):
    sources = [BIRDS | {"weight": 3}, {"type": "folder", "path": "photos", "weight": 1}]
    pipeline = Served(birds, {"type": "mix", "sources": sources}, recipe, **entry).pipeline
    split, epoch = "val" if "splits" in entry else "", data.draw(st.integers(0, 3))

    def steps(world, position):
        request = Request("it", 8 // world, True, 5, world_size=world, split=split, epoch=epoch)
        resolved = resolve(request, {"it": pipeline})
        ordered, found = resolved.plan.epoch(epoch), []
        while step := ordered.step_at(position):
            shares = (step.share(rank, world, 8 // world) for rank in range(world))
            pairs = (
                zip(rows[ok].tolist(), draws[ok].tolist(), strict=True)
                for rows, draws, ok in shares
            )
            found.append((position := step.end, step.group, sorted(itertools.chain(*pairs))))
        return resolved, found

    resolved, before = steps(worlds[0], 0)
    done = data.draw(st.integers(1, len(before)))
    again, after = steps(worlds[1], before[done - 1][0])
    assert (again.plan_fingerprint, after) == (resolved.plan_fingerprint, before[done:])
    assert len(before) == resolved.description().steps
    items = resolved.variant.selection.items[[row for *_, pairs in before for row, _ in pairs]]
    assert len(items) == entry.get("epoch_size", len(resolved.variant))
    assert abs((items < 40).sum() - 0.75 * len(items)) < 1
    assert "where" not in entry or not (items[items < 40] % 7 == 3).any()


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, module_fleet):
    folder = write_birds(tmp_path_factory.mktemp("served"))
    sources = [BIRDS | {"weight": 3}, {"type": "folder", "path": "photos", "weight": 1}]
    entry = {"source": {"type": "mix", "sources": sources}, "recipe": BUCKETS, "epoch_size": 64}
    file = write_pipelines(folder, it=entry | {"splits": HALVES, "balance": "label"})
    served = module_fleet.gateway(file, module_fleet.redis().url, workers=1)
    served.file = file
    return served


def test_loaders_resume_a_balanced_mix_of_buckets_on_other_ranks(gateway):
    def samples(batches):
        return sorted(
            digests(each["image"][at] for each in batches for at in np.flatnonzero(each["valid"]))
        )

    with Loader(gateway.grpc, "it", 8, split="train") as whole:
        stream = iter(whole)
        next(stream), next(stream)
        state, rest = whole.state_dict(), [samples([each]) for each in stream]
    first, second = (
        Loader(gateway.http, "it", 4, split="train", rank=n, world_size=2) for n in range(2)
    )
    with first, second:
        first.load_state_dict(state)
        second.load_state_dict(state)
        assert [samples(step) for step in zip(first, second, strict=True)] == rest
    with (
        Loader(gateway.grpc, "it", 8, split="val") as other,
        pytest.raises(InvalidInput, match="from other data"),
    ):
        other.load_state_dict(state)
    wait_until(lambda: gateway.get("/v1/preview?pipeline=it").is_success, "a preview")


@pytest.mark.parametrize("route", ["grpc", "http", "file"])
def test_a_column_holds_the_loaders_rows(gateway, route, monkeypatch):
    monkeypatch.setattr(census, "_PAGE_ROWS", 7)  # in local mode
    settings = {"split": "val", "options": {"augment": False}, "workers": 1}
    with Loader(getattr(gateway, route), "it", 64, **settings) as loader:
        labels, paths = loader.column("label"), loader.column("path")
        assert labels.dtype == np.int64 and len(labels) == len(paths) == len(loader.dataset)
        for batch in loader:
            assert np.array_equal(labels[batch["index"]], batch["label"])
            assert [paths[row] for row in batch["index"]] == batch["path"]
        assert None in loader.column("quality") and set(loader.column("width")) == {12, 24}
        with pytest.raises(InvalidInput, match="did you mean 'label'"):
            loader.column("lable")
    with Loader(getattr(gateway, route), "it", 1, subset=[5, 2], **settings) as some:
        assert some.column("path") == [paths[5], paths[2]]


def test_check_prints_classes_and_empty_captions_for_every_source(gateway, figures):
    printed = run_batchwell("check", gateway.file, "--batch-size", "4").stdout
    val = open_pipeline(gateway.file, "it").variant_for({}, "val").selection.items
    owls, own = int((val[val < 40] % 4 == 0).sum()), int((val < 40).sum())
    assert f"it, split val: {len(val)} rows from 80 items; 64 samples in " in printed
    assert (
        f"  sources[0]: {own} rows, 75.0% of an epoch\n"
        f"    classes: emu ({own - owls}), owl ({owls})\n"
        f"    captions: {own} of {own} are empty\n"
    ) in printed
    printed = run_batchwell("check", figures / "pipelines.yaml").stdout
    assert "classes of annotations: person (" in printed and "are empty" not in printed


@pytest.mark.parametrize(
    ("paired", "files", "expected"),
    [
        (False, {}, "captions: 2 of 2 are empty"),
        (True, {}, "captions: none"),
        (True, {"images/0.txt": "an owl"}, "captions: 1 of 2 are empty"),
    ],
)
def test_pictures_with_partners_need_no_captions(tmp_path, paired, files, expected):
    pictures = {f"{folder}/{n}.png": png(n) for folder in ("images", "targets") for n in range(2)}
    source = {"type": "folder", "path": "images"}
    source |= {"paired": {"target": {"path": "targets", "kind": "image"}}} if paired else {}
    entry = {"source": source, "recipe": {"type": "image", "size": 8}}
    pipeline = open_pipeline(
        write_pipelines(write_files(tmp_path, pictures | files), it=entry), "it"
    )
    assert expected in pipeline.census.lines(pipeline.default.selection.items)
