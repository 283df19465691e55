"""${VAR} in the pipelines file."""

import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.pipeline import Blueprint
from batchwell_service.pipeline.config import read_pipelines


def entry(tmp_path, text):
    (tmp_path / "p.yaml").write_text(f"pipelines:\n  it: {text}\n")
    return read_pipelines(tmp_path / "p.yaml")[0]


@pytest.mark.parametrize(
    ("written", "variable", "expected"),
    [
        ('"${V:-32}"', "", 32),
        ("'${V:-32}'", "64", 64),
        ('"${V:-1}"', "0.10", 0.1),
        ('"${V}"', "1e-3", 0.001),
        ('"${V}"', "-2", -2),
        ('"${V}"', "1.0", 1.0),
        ('"${V:-true}"', "false", False),
        ('"${V:-null}"', "", None),
        ('"${V:-null}"', "7", 7),
        ('["${V}"]', "7", [7]),
        ('"${V}"', "007", "007"),
        ('"${V:-1}"', "007", "007"),
        ('"${V}"', "no", "no"),
        ('"${V}"', "2024-01-02", "2024-01-02"),
        ('"${V}"', "[1, 2]", "[1, 2]"),
        ('"${V}"', "1\n", "1\n"),
        ('"${V:-}"', "", ""),
        ('"${V:-baseline}"', "2017", "2017"),
        ('!!str "${V}"', "1.10", "1.10"),
        ('"${V}${V}"', "1", "11"),
        ('"32"', "", "32"),
    ],
)
def test_a_whole_value_has_the_type_of_a_typed_one(
    tmp_path, monkeypatch, written, variable, expected
):
    monkeypatch.setenv("V", variable)
    found = entry(tmp_path, f"{{source: {{args: {{a: {written}}}}}}}").entry.source["args"]["a"]
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize("name", ["1.10", "12e3456"])
def test_what_may_be_a_name_or_a_number_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setenv("V", name)
    with pytest.raises(InvalidInput, match=f"args.a: V is {name}, .* !!str"):
        entry(tmp_path, '{source: {args: {a: "${V}"}}}')


@pytest.mark.parametrize("name", ["007", "2017", "1.10", "1e3", "true", "null"])
def test_paths_and_names_stay_text(tmp_path, monkeypatch, name):
    monkeypatch.setenv("V", name)
    text = (
        '{source: {type: folder, path: "${V:-1}", split: "${V}"}, recipe: {type: image, size: 8}}'
    )
    options = Blueprint(entry(tmp_path, text)).source.options
    assert (options.path[0].path, options.split) == (tmp_path / name, name)


def test_options_read_a_variable_as_they_read_a_typed_value(tmp_path):
    text = """{
      source: {type: mix, sources: [
        {weight: <0.5>, type: folder, path: a, split: <null>},
        {weight: <2>, type: python, factory: "builtins:dict", image_field: <1>}]},
      recipe: {type: image, size: <32>, hflip: <true>, views: [{count: <2>, size: <16>}]},
      transforms: [{type: affine, degrees: <10>, p: <0.5>}, {type: jpeg, quality: [<5>, <50>]}],
      splits: {a: <0.5>, b: <0.5>}, epoch_size: <100>, cache: <false>}"""

    def read(before, after):
        made = Blueprint(entry(tmp_path, text.replace("<", before).replace(">", after)))
        own = made.spec.entry.model_dump(exclude={"source", "recipe", "transforms"})
        steps = [step.options for steps in made.step_lists for step in steps]
        sources = [each.options.model_dump() for each in made.source]
        return own, steps, sources, made.recipe_options.portable()

    assert read('"${UNSET_HERE:-', '}"') == read("", "")
