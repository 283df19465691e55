import pytest

import batchwell
from batchwell_service.base.yaml_file import read_yaml
from batchwell_service.pipeline import Blueprint
from batchwell_service.pipeline.config import read_pipelines

CLEAN = """\
pipelines:
  pose:
    source: {type: coco, annotations: annotations/a.json, images: images}
    recipe: {type: openpose, size: 256, augment: false}
"""


def read(tmp_path, text, encoding="utf-8", newline=None):
    (tmp_path / "p.yaml").write_text(text, encoding, newline=newline)
    return [Blueprint(spec) for spec in read_pipelines(tmp_path / "p.yaml")]


def test_paths_start_at_the_files_folder_and_variables_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PHOTOS", "/mnt/a: b")
    monkeypatch.setenv("SIDE", "128")
    text = CLEAN.replace("images}", '"${PHOTOS}/${PART:-train}"}').replace("256", '"${SIDE}"')
    (pose,) = read(tmp_path, text)
    assert pose.source.options.annotations == tmp_path / "annotations/a.json"
    assert str(pose.source.options.images) == "/mnt/a: b/train"
    assert pose.recipe_options.size == (128, 128)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("annotations/", "annotations\\"), "utf-8"),
        (CLEAN.replace("false", "no"), "utf-8"),
        ("version: 1\n" + CLEAN, "utf-8"),
    ],
)
def test_a_file_typed_on_windows_reads_like_a_clean_one(tmp_path, text, encoding):
    (clean,), (typed,) = read(tmp_path, CLEAN), read(tmp_path, text, encoding, "\r\n")
    assert typed.source.options == clean.source.options
    assert typed.recipe_options == clean.recipe_options


@pytest.mark.parametrize("name", ["on", "2017", "010", "1e3", "2024-01-02", "1.10"])
def test_names_stay_text(tmp_path, name):
    assert read(tmp_path, CLEAN.replace("pose:", f"{name}:"))[0].spec.name == name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size:", "sise:", r"pipelines.pose.recipe: unknown key 'sise'; did you mean 'size'"),
        ("recipe:", "recipes:", "unknown key 'recipes'; did you mean 'recipe'"),
        ("pipelines:", "pipeline:", "did you mean 'pipelines'"),
        ("openpose", "OpenPose", "unknown type 'OpenPose'; did you mean 'openpose'"),
        ("type: coco, ", "", "'type' is missing"),
        (", images: images", "", "'images' is missing"),
        ("256", "-3", "size is -3"),
        ("256", "big", "size is 'big'"),
        ("256", "4", "stride 8 is over size 4"),
        ("size: 256", "size: 256, size: 128", "line 4: 'size' is given twice"),
        ("    recipe", "\trecipe", "line 4.*not tabs"),
        ("    recipe", "\xa0\xa0\xa0\xa0recipe", "line 4.*non-breaking space"),
        ("size: 256", "size:\xa0256", "line 4.*non-breaking space"),
        ("images}", r'"\photos"}', "forward slashes, or in single quotes"),
        ("images}", r'"Question:\n\(x\)"}', "unknown escape"),
        ("images}", r'"my\train\"}', "line 3: .*forward slashes, or in single quotes"),
        ("images}", r'"data\train"}', "control character.*forward slashes"),
        ("images}", "images, args: {names: {1: cat}}}", "line 3: the key 1 under 'args'.*quote"),
        ("    recipe", "    transforms: [{args: {a: [{true: 1}]}}]\n    recipe", "list of pairs"),
        ("images}", '"${NO_SUCH_VARIABLE}"}', "export NO_SUCH_VARIABLE"),
        ("pipelines:", "version: 2\npipelines:", "upgrade Batchwell"),
        (CLEAN, "", "names no pipelines"),
    ],
)
def test_a_mistake_gets_one_line_with_the_fix(tmp_path, old, new, message):
    with pytest.raises(batchwell.Error, match=message) as caught:
        read(tmp_path, CLEAN.replace(old, new))
    assert "p.yaml" in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"'C:\Users\me\set'", r"C:\Users\me\set"),
        (r"D:\new\train", r"D:\new\train"),
        (r'"Q:\nwhat is it"', "Q:\nwhat is it"),
        (r'"Q:\nwhat\nA:\n"', "Q:\nwhat\nA:\n"),
        (r'"A:\tthe left one"', "A:\tthe left one"),
        (r'"C:\\Users\\me"', r"C:\Users\me"),
        (r'"Q:\n{text}"', "Q:\n{text}"),
        ("my\xa0photos", "my\xa0photos"),
        ('{"1": [[2, b]]}', {"1": [[2, "b"]]}),
    ],
)
def test_a_value_arrives_as_it_was_meant(tmp_path, typed, meant):
    (tmp_path / "p.yaml").write_text(f"args: {{a: {typed}, b: 1}}", "utf-8")
    assert read_yaml(tmp_path / "p.yaml") == {"args": {"a": meant, "b": 1}}


@pytest.mark.parametrize(
    "typed",
    [r"data\train", r"data\val", r"data\new", r"data\images\train", r"D:\new", r"C:\Users\me"],
)
def test_a_windows_path_in_double_quotes_is_refused_with_the_fix(tmp_path, typed):
    (tmp_path / typed.replace("\\", "/")).mkdir(parents=True)
    with pytest.raises(batchwell.Error, match="forward slashes, or in single quotes"):
        read(tmp_path, CLEAN.replace("images}", f'"{typed}"}}'))


@pytest.mark.parametrize("typed", [r"C:\temp", r"D:\new\train", r"e:\bin\all"])
def test_it_is_refused_in_arguments_too_though_yaml_knows_its_escapes(tmp_path, typed):
    (tmp_path / "p.yaml").write_text(f'a: 1\nargs: {{root: "{typed}"}}', "utf-8")
    with pytest.raises(batchwell.Error, match=r"line 2: .*forward slashes, or in single quotes"):
        read_yaml(tmp_path / "p.yaml")


def test_a_path_that_really_holds_a_tab_is_kept(tmp_path):
    for name in ("data\train", "data/train"):
        (tmp_path / name).mkdir(parents=True)
    (pose,) = read(tmp_path, CLEAN.replace("images}", r'"data\train"}'))
    assert pose.source.options.images == tmp_path / "data\train"


@pytest.mark.parametrize(
    "typed",
    [r"data\images\train", r"'.\data\images\train\'", r'"data\\users"', r"~\data\images"],
)
def test_any_folder_name_may_follow_a_backslash(tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    (pose,) = read(tmp_path, CLEAN.replace("images}", f"{typed}}}"))
    assert pose.source.options.images == tmp_path.joinpath(*typed.strip("\"'~").split("\\"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [(r'"a\tb\u00e9\x41"', "a\tbéA"), (r'"say \"a\""', 'say "a"'), (r'"a\\i"', "a\\i")],
)
def test_escapes_that_yaml_knows_keep_their_meaning(tmp_path, typed, meant):
    (tmp_path / "p.yaml").write_text(f"a: {typed}", "utf-8")
    assert read_yaml(tmp_path / "p.yaml") == {"a": meant}
