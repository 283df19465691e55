import pytest

from batchwell.wire.errors import InvalidInput
from tests.harness.batches import open_pipeline
from tests.harness.captions import IDS, WORDS, write_tokenizer
from tests.harness.image_sets import png, write_files

TOKENIZE = {"type": "tokenize", "tokenizer": "tokenizer"}


@pytest.fixture(autouse=True)
def images(tmp_path):
    pytest.importorskip("tokenizers")
    write_files(tmp_path, {"images/a.png": png(), "images/a.txt": "a . dog . runs"})


def test_it_sees_the_caption_after_dropout_and_shuffling(batches_of, tmp_path):
    write_tokenizer(tmp_path)
    recipe = {"type": "buckets", "density": 256, "caption_dropout": 0.3, "shuffle_tags": True}
    source = {"type": "folder", "path": "images", "repeats": 30}
    entry = {"source": source, "recipe": recipe | {"tag_separator": " . "}}
    (batch,) = batches_of([TOKENIZE | {"max_length": 6}], 30, entry=entry)
    assert "" in batch["caption"] and len(set(batch["caption"])) > 3
    assert batch["input_ids"].shape == batch["attention_mask"].shape == (30, 6)
    for caption, ids, mask in zip(
        batch["caption"], batch["input_ids"], batch["attention_mask"], strict=True
    ):
        assert [WORDS[each] for each in ids[mask == 1]] == caption.split()
        assert not ids[mask == 0].any()


def test_its_length_and_padding_are_the_models_also_in_validation(batches_of, tmp_path):
    write_tokenizer(tmp_path, pad_token={"content": "<end>"}, model_max_length=7)
    (batch,) = batches_of([TOKENIZE], options={"augment": False})
    assert batch["input_ids"][0, 4:].tolist() == [IDS["runs"], IDS["<end>"], IDS["<end>"]]
    (batch,) = batches_of([TOKENIZE], options={"transforms": {"tokenize": {"max_length": 3}}})
    assert batch["input_ids"].tolist() == [[IDS["a"], IDS["."], IDS["dog"]]]


def test_another_tokenizer_is_another_queue(batches_of, tmp_path):
    queues = set()
    for name in ("<pad>", "<end>"):
        folder = write_tokenizer(tmp_path / name, pad_token=name, model_max_length=7)
        batches_of([TOKENIZE | {"tokenizer": str(folder)}])
        queues.add(open_pipeline(tmp_path / "pipelines.yaml", "it").queue)
    assert len(queues) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "add 'max_length'"),
        ({"max_length": 5, "pad_token": "absent"}, "set 'pad_token'"),
        ({"max_length": 5, "field": "text"}, "no text in the field 'text'"),
    ],
)
def test_mistakes(batches_of, tmp_path, options, message):
    write_tokenizer(tmp_path, model_max_length=10**30)
    with pytest.raises(InvalidInput, match=message):
        batches_of([TOKENIZE | options])


@pytest.mark.slow
def test_a_model_on_the_hub_by_name(batches_of):
    name, hub = "google-t5/t5-small", pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    (batch,) = batches_of([TOKENIZE | {"tokenizer": name, "max_length": 77}])
    (ids,), length = batch["input_ids"], batch["attention_mask"].sum()
    assert len(ids) == 77 and 1782 in ids  # dog
    assert ids[length - 1] == 1 and not ids[length:].any()  # </s>, and then <pad>
