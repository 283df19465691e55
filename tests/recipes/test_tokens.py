"""Word tokens, vocabularies and Hugging Face tokenizers."""

import json
import os
import pickle
import sys

import pytest

from batchwell.wire.errors import InvalidInput
from batchwell_service.recipes.captions import tokenizers as our_tokenizers
from batchwell_service.recipes.captions.vocabulary import read_vocabulary
from batchwell_service.recipes.captions.words import words
from tests.harness.batches import open_pipeline, undisturbed
from tests.harness.captions import IDS, some_captions, write_precomp
from tests.harness.processes import run_batchwell


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A dog. It runs.", "a dog . it runs ."),
        ("A man's dogs' toys aren't here!", "a man 's dogs ' toys are n't here !"),
        ('A sign says "Stop." (Really?)', "a sign says `` stop . '' ( really ? )"),
        ("Mr. Li of the U.S. army, at 3:30 p.m.", "mr. li of the u.s. army , at 3:30 p.m ."),
        ("$1,000.50 -- or 5%...", "$ 1,000.50 -- or 5 % ..."),
        ("We cannot, I'm gonna.", "we can not , i 'm gon na ."),
        ("A black-and-white t.v/radio", "a black-and-white t.v/radio"),
        ("\u201cCaf\u00e9\u201d\u00a0Z\u00dcRICH", "\u201c caf\u00e9 \u201d z\u00fcrich"),
        ("", ""),
    ],
)
def test_words_follow_the_treebank(caption, expected):
    assert words(caption) == expected.split()


def tokens_of(file):
    (batch,) = undisturbed(file, "it", 100, shuffle=False)
    return batch["tokens"].tolist()


def test_tokens_are_marked_padded_and_cut(tmp_path, pipeline_file):
    write_precomp(tmp_path, ["A zebra", "A dog. It runs."], 2)
    assert tokens_of(pipeline_file()) == [[1, 4, 5, 9, 8, 7, 9, 2], [1, 4, 3, 2, 0, 0, 0, 0]]
    assert tokens_of(pipeline_file(max_length=5)) == [[1, 4, 5, 9, 2], [1, 4, 3, 2, 0]]


def test_captions_are_tokenised_once_for_each_vocabulary(tmp_path, pipeline_file, monkeypatch):
    write_precomp(tmp_path, ["a dog", "a cat"], 2)
    seen = []
    monkeypatch.setattr(our_tokenizers, "words", lambda text: seen.append(text) or words(text))
    first = open_pipeline(pipeline_file(), "it")
    assert tokens_of(pipeline_file(dtype="float16")) == [[1, 4, 5, 2], [1, 4, 6, 2]]
    assert len(seen) == 2

    (tmp_path / "vocab.json").write_text(json.dumps(IDS | {"dog": 6, "cat": 5}))
    assert tokens_of(pipeline_file()) == [[1, 4, 6, 2], [1, 4, 5, 2]]
    second = open_pipeline(pipeline_file(), "it")
    assert second.default.output_fingerprint != first.default.output_fingerprint
    assert second.default.plan_fingerprint == first.default.plan_fingerprint


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickled_vocabulary_is_read_without_its_class(tmp_path, monkeypatch, protocol):
    def explode(self, state):
        raise AssertionError("the pickle ran code")

    kind = type("Vocabulary", (), {"__module__": "__main__", "__setstate__": explode})
    monkeypatch.setattr(sys.modules["__main__"], "Vocabulary", kind, raising=False)
    vocabulary = kind()
    vocabulary.word2idx = IDS | {"caf\u00e9": 11}
    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps(vocabulary, protocol))
    assert read_vocabulary(tmp_path / "vocab.pkl") == vocabulary.word2idx


def test_a_pickle_that_names_anything_else_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "vocab.pkl").write_bytes(pickle.dumps({"word2idx": MakesAFolder()}))
    with pytest.raises(InvalidInput, match=r"vocab\.pkl names 'posix\.mkdir'"):
        read_vocabulary(tmp_path / "vocab.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "batchwell vocab"),
        (b"", "neither JSON nor a pickle"),
        (b'["a"]', "no 'word2idx'"),
        (b'{"word2idx": {"a": -1}}', "no 'word2idx'"),
        (b'{"a": 1, "<unk>": 2}', "lacks <start>, <end>"),
        (pickle.dumps(IDS)[:-9], "no whole pickle"),
    ],
)
def test_an_unusable_vocabulary_is_refused_and_never_rebuilt(
    tmp_path, pipeline_file, content, message
):
    write_precomp(tmp_path, some_captions(2), 2)
    if content is not None:
        (tmp_path / "other").write_bytes(content)
    with pytest.raises(InvalidInput, match=message):
        open_pipeline(pipeline_file(vocab="other"), "it")
    assert (tmp_path / "other").exists() == (content is not None)


def test_the_published_vocabularies_are_read(data):
    sizes = {path.name: len(read_vocabulary(path)) for path in data.glob("captions/vocab/*")}
    assert sizes["coco_precomp_vocab.json"] == 11353
    assert sizes["coco_precomp_vocab.pkl"] == 10006
    assert sizes["f30k_precomp_vocab.pkl"] == 8481


def test_the_command_builds_a_vocabulary_and_replaces_none(tmp_path, pipeline_file):
    write_precomp(tmp_path, ["A dog.", "A dog.", "a cat"], 3)
    command = ("vocab", "train_caps.txt", "-o", "new.json", "--min-count", 2)
    assert run_batchwell(*command, cwd=tmp_path).returncode == 0
    built = json.loads((tmp_path / "new.json").read_text())
    assert " ".join(built["idx2word"].values()) == "<pad> <start> <end> <unk> a . dog"
    assert tokens_of(pipeline_file(vocab="new.json"))[1:] == [[1, 4, 6, 5, 2], [1, 4, 3, 2, 0]]
    again = run_batchwell(*command, cwd=tmp_path)
    assert again.returncode == 1
    assert "new.json exists" in again.stderr


def test_a_tokenizer_by_path_keeps_its_own_padding_id(tmp_path, pipeline_file):
    pytest.importorskip("tokenizers")
    write_precomp(tmp_path, ["dog", "a zebra dog"], 2)
    ids = {"a": 0, "<pad>": 1, "dog": 2, "?": 3}
    model = {"type": "WordLevel", "vocab": ids, "unk_token": "?"}
    saved = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/tokenizer.json").write_text(json.dumps(saved))
    for name in ("mine", "mine/tokenizer.json"):
        assert tokens_of(pipeline_file(tokenizer=name)) == [[0, 3, 2], [2, 1, 1]]
    with pytest.raises(InvalidInput, match=r"cannot load the tokenizer .*absent\.json"):
        open_pipeline(pipeline_file(tokenizer="absent.json"), "it")


def test_a_tokenizer_by_name(tmp_path, pipeline_file):
    name, hub = "google-bert/bert-base-uncased", pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "tokenizer.json")
    except OSError:
        pytest.skip("needs the Hugging Face Hub")
    write_precomp(tmp_path, ["A dog. It runs.", "A cat"], 2)
    assert tokens_of(pipeline_file(tokenizer=name)) == [
        [101, 1037, 3899, 1012, 2009, 3216, 1012, 102],
        [101, 1037, 4937, 102, 0, 0, 0, 0],
    ]
    file = pipeline_file(tokenizer=name, max_length=4)
    assert tokens_of(file) == [[101, 1037, 3899, 102], [101, 1037, 4937, 102]]
    assert open_pipeline(file, "it").default.recipe.meta()["vocab_size"] == 30522
