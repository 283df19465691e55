import csv
import datetime
import decimal
import json

import numpy as np
import pytest

from batchwell import Error
from batchwell.wire.errors import InvalidInput
from tests.harness.image_sets import jpeg, png, write_files
from tests.harness.tables import Served, hugging_face, table, write_table

PHOTOS = {"007.png": png(0), "b c.png": png(1), "é.jpg": jpeg(2)}
ROWS = [
    ["file", "label", "caption", "score", "code"],
    ["007.png", "emu", 'a "big" bird,\nrunning', "1.5", "007"],
    ["b c.png", "cat", "12", "2", "NA"],
    ["é.jpg", "emu", "", "", "12"],
]
EXPECTED = {
    "path": list(PHOTOS),
    "label": [1, 0, 1],
    "caption": ['a "big" bird,\nrunning', "12", ""],
    "score": [1.5, 2.0, None],
    "code": ["007", "NA", "12"],
}


def spelt(rows=ROWS, separator=","):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if set(text) & {separator, "\n", '"'} else text

    return "".join(separator.join(map(cell, row)) + "\n" for row in rows)


def with_cells(change, column):
    return [
        ROWS[0],
        *([change(c) if at == column else c for at, c in enumerate(r)] for r in ROWS[1:]),
    ]


SAVED = {
    "clean": spelt(),
    "semicolons and decimal commas": spelt(with_cells(lambda c: c.replace(".", ","), 3), ";"),
    "tabs": spelt(separator="\t"),
    "bars": spelt(separator="|"),
    "a mark and CRLF": spelt().replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": spelt(separator="\t").encode("utf-16"),
    "Excel's hint": "sep=;\n" + spelt(separator=";"),
    "a title": "Birds, as of May\n\n" + spelt(),
    "a padded title": spelt([["Birds", "", "", "", ""], [""] * 5, *ROWS], ";"),
    "empty rows": spelt([ROWS[0], [], ROWS[1], [""] * 5, *ROWS[2:], [" "], []]),
    "an empty last column": spelt([[*row, ""] for row in ROWS]),
    "an empty first column": spelt([["", *row] for row in ROWS]),
    "other case": spelt([["File", "LABEL", " Caption ", "score", "code"], *ROWS[1:]]),
    "spaces": spelt(separator=", ").replace('a "big" bird,', 'a "big" bird,'),
    "a fence": f"```csv\n{spelt()}```\n",
    "a second header": spelt([*ROWS[:2], ROWS[0], *ROWS[2:]]),
    "no suffixes": spelt(with_cells(lambda name: name.rpartition(".")[0], 0)),
    "Windows paths": spelt(with_cells(lambda name: f".\\{name.upper()}", 0)),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_csv_as_people_save_it_reads_like_a_clean_one(tmp_path, how):
    write_files(
        tmp_path, {"labels.csv": SAVED[how]} | {f"photos/{n}": d for n, d in PHOTOS.items()}
    )
    served = table(tmp_path, "labels.csv", images="photos")
    batch = served.batch()
    assert batch.keys() == {*EXPECTED, "image", "index", "valid"}
    assert {key: batch[key] for key in EXPECTED} == EXPECTED
    assert (served.classes, batch["valid"], served.notices) == (["cat", "emu"], [True] * 3, "")


def records(**renamed):
    columns = {"file": EXPECTED["path"], "label": ["emu", "cat", "emu"]}
    columns |= {key: EXPECTED[key] for key in ("caption", "score", "code")}
    return {renamed.get(key, key): values for key, values in columns.items()}


def write_any(path, columns):
    rows = [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]
    if path.suffix == ".jsonl":
        write_files(path.parent, {path.name: "".join(json.dumps(row) + "\n" for row in rows)})
    elif path.suffix in (".csv", ".tsv"):
        cells = [
            list(columns),
            *(["" if v is None else str(v) for v in row.values()] for row in rows),
        ]
        write_files(path.parent, {path.name: spelt(cells, "," if path.suffix == ".csv" else "\t")})
    else:
        write_table(path, columns)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather", "csv", "tsv", "jsonl"])
def test_every_format_gives_the_batches_of_a_folder_with_that_metadata(tmp_path, suffix):
    write_any(write_files(tmp_path, PHOTOS) / f"set.{suffix}", records())
    batch = table(tmp_path, f"set.{suffix}").batch()
    assert {key: batch[key] for key in EXPECTED} == EXPECTED
    metadata = "parquet" if suffix in ("arrow", "feather") else suffix
    write_any(
        write_files(tmp_path / "set", PHOTOS) / f"metadata.{metadata}", records(file="file_name")
    )
    of_folder = Served(tmp_path, {"type": "folder", "path": "set"}).batch()
    assert {key: of_folder[key] for key in EXPECTED} == EXPECTED
    assert np.array_equal(batch["image"], of_folder["image"])


def test_a_checkpoint_holds_the_values_and_not_the_way_they_were_saved(tmp_path):
    def identity(name, text):
        return table(write_files(tmp_path, {name: text}), name, None).pipeline.source.index.identity

    clean = identity("a.csv", spelt())
    assert (
        identity("b.csv", SAVED["a mark and CRLF"]) == clean == "b85d40cd9341bb96ab254174f2b59d53"
    )
    assert identity("c.csv", spelt().replace("NA", "NB")) != clean


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("007.png,emu\nb c.png,cat\n", {}, "line 1 holds '007.png, emu', which are no names"),
        (
            "file,label\n007.png,emu,big\n" + "b c.png,cat\n" * 2,
            {},
            "line 2 has 3 cells under 2 names",
        ),
        ('file,label\n007.png,"emu\nb c.png,cat\n', {}, "line 2 cannot be read"),
        ("file,label,label\n007.png,a,b\n", {}, "names the column 'label' twice"),
        ("\n\n", {}, "is empty"),
        ("file,label\n007.png,0\nb c.png,NA\né.jpg,10\n", {}, "numbers, but for 'NA'"),
        ("file,n\n007.png,2\nTotal,2\n", {}, "line 3 looks like a total"),
        ("file,label\n007.png,emu\nb c.png,Emu.\n", {}, "'emu' and 'Emu.' look like one class"),
        ("file,label\n", {}, "has no rows"),
        ("what,label\n007.png,a\n", {}, r"no column of pictures .*\(found: what, label\)"),
        (spelt(), {"label_field": "labels"}, "for 'label_field', did you mean 'label'"),
        (spelt(), {"label_field": "score"}, "'score' holds values that are neither names"),
        (spelt(), {"images": "."}, r"none of the 3 pictures .* it is in .*photos, so name that"),
        (spelt(), {"classes": ["emu"]}, "b c.png has the class 'cat', which 'classes' lacks"),
        (spelt(), {"max_disk": "1GB"}, "'max_disk' is for pictures inside Parquet"),
        ("file\ntwice\n", {}, "fits both 'twice.jpg' and 'twice.png'"),
        ("file\nhttp://127.0.0.1/a.png\n", {}, "is a URL"),
        (b"file\ncaf\xe9.png\n", {}, "line 2: byte 0xe9 .*'encoding'"),
    ],
)
def test_a_wrong_csv_is_refused_with_its_place(tmp_path, text, options, message):
    write_files(tmp_path / "photos", PHOTOS | {"twice.png": png(), "twice.jpg": jpeg()})
    with pytest.raises(InvalidInput, match=message):
        table(write_files(tmp_path, {"a.csv": text}), "a.csv", **{"images": "photos"} | options)


def test_a_number_that_could_be_two_stays_text_and_accents_make_no_second_class(tmp_path):
    text = "a;b;c;d;label\n1.400;1,400;0.125;nan;\u00e9mu\n700;700;1.400;2;e\u0301mu\n"
    batch = table(write_files(tmp_path, {"a.csv": text}), "a.csv", None).batch()
    assert np.isnan(batch.pop("d")[0])
    assert batch == {
        "a": ["1.400", "700"],
        "b": ["1,400", "700"],
        "c": [0.125, 1.4],
        "label": [0, 0],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unnamed: 0,kind\n0,photo\n1,text\n", {"Unnamed: 0": [0, 1], "kind": ["photo", "text"]}),
        ("Birds, in May\n\nid,text\n1,a\n", {"id": [1], "text": ["a"]}),
        (
            'id\ttext\n1\t"Hi she\n2\tfine\n3\ta 32"\n',
            {"id": [1, 2, 3], "text": ['"Hi she', "fine", 'a 32"']},
        ),
        ('id\ttext\n1\t"Hi" she said\n', {"id": [1], "text": ['"Hi" she said']}),
        (f"id,text\n1,{'long ' * 40_000}.\n", {"id": [1], "text": ["long " * 40_000 + "."]}),
    ],
    ids=["odd header", "wide title", "stray quotes", "inner quotes", "long cell"],
)
def test_no_row_is_lost_to_a_header_or_a_quote(tmp_path, text, expected):
    assert table(write_files(tmp_path, {"a.csv": text}), "a.csv", None).batch() == expected


def test_a_root_gives_one_table_and_one_split_of_it(tmp_path):
    names = [
        "a/train-0",
        "a/train_small-0",
        "a/test_x-0",
        "a/test_y-0",
        "b/label=train/0",
        "b/label=bus/0",
    ]
    for number, name in enumerate(names):
        write_table(tmp_path / f"{name}.parquet", {"x": [number]})
    assert table(tmp_path, "a", None, split="train").batch() == {"x": [0]}
    assert table(tmp_path, "b", None).batch() == {"x": [5, 4], "label": [0, 1]}
    with pytest.raises(InvalidInput, match="both 'test_x' and 'test_y'"):
        table(tmp_path, "a", None, split="test")
    write_table(tmp_path / "a/160px/train-0.parquet", {"x": [0]})
    with pytest.raises(InvalidInput, match=r"holds '160px/train-0\.parquet' and 'train-0"):
        table(tmp_path, "a", None, split="train")
    for count in (1, 2):
        write_table(tmp_path / f"c/data-00000-of-0000{count}.arrow", {"x": [count]})
    write_files(
        tmp_path, {"c/state.json": '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}'}
    )
    assert table(tmp_path, "c", None).batch() == {"x": [1]}


def test_a_contests_test_split_has_no_label(tmp_path):
    write_files(
        tmp_path, PHOTOS | {"train.csv": "file,label\n007.png,cat\n", "test.csv": "file\né.jpg\n"}
    )
    served = table(tmp_path, ".", split="test")
    assert (served.classes, served.batch()["label"]) == (["cat"], [-1])


def test_kaggles_ids_and_a_named_label(tmp_path):
    files = {
        "train/1.jpg": jpeg(1),
        "train/20.jpg": jpeg(2),
        "a.csv": "id,breed\n1,pug\n20,collie\n3,pug\n",
    }
    write_files(tmp_path, files)
    assert "(found: breed)" in table(tmp_path, "a.csv", images="train").notices
    served = table(tmp_path, "a.csv", images="train", label_field="Breed")
    assert "1 pictures are missing" in served.notices
    batch = served.batch()
    assert (batch["label"][:2], batch["valid"]) == ([1, 0], [True, True, False])
    assert (
        table(tmp_path, "a.csv", images="train", skip_missing=True).batch()["valid"] == [True] * 2
    )
    write_files(tmp_path, {"train/3.png": png()})
    assert (
        table(tmp_path, "a.csv", images="train", label_field="Breed").batch()["path"][2] == "3.png"
    )


def test_rows_without_a_recipe_keep_one_type_in_every_batch(tmp_path):
    import pyarrow as pa

    columns = {
        "x": pa.array([1.5, None], pa.float32()),
        "count": [1, None],
        "small": pa.array([1, 2], pa.int8()),
        "text": ["007", None],
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "tokens": [[1], [2, 3]],
        "matrix": [[[1, 2]], [[3, 4]]],
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "day": [datetime.date(2024, 2, 1), None],
        "price": [decimal.Decimal("1.25"), decimal.Decimal("2.50")],
        "box": [{"w": 1}, None],
        "label": ["spam", "ham"],
    }
    served = table(tmp_path, write_table(tmp_path / "a.parquet", columns).name, None)
    first, second = served.batches(1)
    assert served.classes == ["ham", "spam"]
    assert {key: type(value) for key, value in first.items()} == {
        k: type(v) for k, v in second.items()
    }
    stacked = {k: (v.dtype.name, v.tolist()) for k, v in first.items() if isinstance(v, np.ndarray)}
    assert stacked == {
        "x": ("float32", [1.5]),
        "small": ("int8", [1]),
        "vector": ("float32", [[1, 2]]),
        "matrix": ("int64", [[[1, 2]]]),
        "price": ("float64", [1.25]),
        "label": ("int64", [1]),
    }
    assert np.isnan(second["x"][0]) and second["tokens"][0].tolist() == [2, 3]
    listed = ("count", "text", "kind", "day", "box")
    assert [first[key] + second[key] for key in listed] == [
        [1, None],
        ["007", None],
        ["b", "a"],
        ["2024-02-01", None],
        [{"w": 1}, None],
    ]


def test_the_formats_own_test_files_are_served(tmp_path, data):
    import pyarrow.parquet as pq

    for path in sorted((data / "parquet").glob("*.parquet")):
        batch = table(tmp_path, str(path), None).batch()
        assert list(batch) == pq.read_schema(path).names, path.name
        assert {len(values) for values in batch.values()} == {pq.read_metadata(path).num_rows}
    name = str(data / "parquet/delta_encoding_optional_column")
    with open(f"{name}_expect.csv") as file:
        expected = list(zip(*list(csv.reader(file))[1:], strict=True))
    for path in (f"{name}.parquet", f"{name}_expect.csv"):
        found = table(tmp_path, path, None).batch().values()
        assert [tuple("" if v is None else str(v) for v in each) for each in found] == expected


def test_json_lines_keep_their_text_and_may_lack_keys(tmp_path):
    text = '{"day": "2024-02-01", "id": 7}\n\n{"id": "a7", "extra": [1]}\n'
    batch = table(write_files(tmp_path, {"a.jsonl": text}), "a.jsonl", None).batch()
    assert batch == {"day": ["2024-02-01", None], "id": ["7", "a7"], "extra": [None, [1]]}


def test_several_files_are_one_table_with_their_folders_columns(tmp_path):
    for year, values in ((2023, [1]), (2024, [2.5])):
        write_table(tmp_path / f"set/year={year}/part-0.parquet", {"x": values})
    write_files(tmp_path, {"set/_SUCCESS": "", "a-1.csv": "x,Y\n1,2\n", "a-2.csv": "y,x\n3,007\n"})
    assert table(tmp_path, "set", None).batch() == {"x": [1, 2.5], "year": [2023, 2024]}
    assert table(tmp_path, "a-*.csv", None).batch() == {"x": ["1", "007"], "Y": [2, 3]}
    write_table(tmp_path / "set/other.parquet", {"y": [1]})
    with pytest.raises(InvalidInput, match="differ in the column 'x'"):
        table(tmp_path, "set", None)


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001-ab12.parquet", "data/test-00000-of-00001-cd34.parquet"),
        ("train/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow"),
    ],
)
def test_a_hugging_face_root_needs_its_split_and_names_its_classes(tmp_path, names):
    for name, labels in zip(names, ([2, 0, 1], [2, -1]), strict=True):
        pictures = [jpeg(n) for n in range(len(labels))]
        write_table(tmp_path / "set" / name, hugging_face(pictures, labels, ["emu", "cat", "dog"]))
    write_table(tmp_path / "set/train/cache-0123.arrow", {"indices": [0]})
    with pytest.raises(InvalidInput, match="look like splits; add 'split: train'"):
        table(tmp_path, "set")
    with pytest.raises(InvalidInput, match="did you mean 'train'"):
        table(tmp_path, "set", split="trian")
    for split, labels in (("train", [2, 0, 1]), ("test", [2, -1])):
        served = table(tmp_path, "set", split=split)
        assert (served.classes, served.batch()["label"]) == (["emu", "cat", "dog"], labels)
    ordered = table(tmp_path, "set", split="train", classes=["cat", "dog", "emu"])
    assert ordered.batch()["label"] == [1, 2, 0]
    with pytest.raises(InvalidInput, match="has pictures in 'image'; add a recipe"):
        table(tmp_path, "set", None, split="train")


def test_named_labels_agree_between_the_files_of_two_splits(tmp_path):
    write_files(
        tmp_path, {"set/train.csv": "label\ncat\ndog\nemu\n", "set/val.csv": "label\ncat\nemu\n"}
    )
    assert table(tmp_path, "set/train.csv", None).batch() == {"label": [0, 1, 2]}
    with pytest.raises(InvalidInput, match=r"such as 'dog'.*'split'.*'classes'"):
        table(tmp_path, "set/val.csv", None)
    assert table(tmp_path, "set", None, split="val").batch() == {"label": [0, 2]}
    write_files(tmp_path, {"names.txt": "emu\ndog\ncat\n"})
    assert table(tmp_path, "set/val.csv", None, classes="names.txt").batch() == {"label": [2, 0]}
    assert table(tmp_path, "set/{train,val}.csv", None).batch() == {"label": [0, 1, 2, 0, 2]}


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    path = write_table(tmp_path / f"a.{suffix}", {"x": list(range(1000))})
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(Error, match=rf"a\.{suffix} cannot be read as .*; copy it again"):
        table(tmp_path, path.name, None)
