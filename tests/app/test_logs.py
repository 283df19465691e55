import json
import signal

import pytest

import batchwell
from batchwell import BadSampleWarning, Loader
from tests.harness.image_sets import png, write_files
from tests.harness.processes import run_batchwell, wait_until
from tests.harness.toy import write_pipelines
from tests.harness.watching import CODES, awkward_photos

_NOISY = """
import logging, os, warnings

class Noisy:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        print("from print", flush=True)
        os.write(2, b"from C \\xff\\n")
        raise KeyError("a bug")

def make():
    logging.getLogger("library").warning("from a library")
    warnings.warn("from warnings")
    return Noisy()
"""


def test_every_line_of_a_json_log_is_json(fleet, tmp_path):
    write_files(tmp_path, {"noisy.py": _NOISY})
    file = write_pipelines(tmp_path, it={"source": {"type": "python", "factory": "noisy:make"}})
    redis = fleet.redis()
    worker = fleet.worker(file, redis.url, 1, "--log-format=json", wait=False)
    gateway = fleet.gateway(file, redis.url, BATCHWELL_LOG_FORMAT="json")
    with pytest.raises(batchwell.Error, match="a bug"):
        Loader(gateway.grpc, "it", 2).peek()
    for process in (worker, gateway):
        process.signal_group(signal.SIGTERM)
        assert process.popen.wait() == 0
    entries = [json.loads(line) for line in (worker.log + gateway.log).splitlines()]
    assert all(entry.keys() == {"time", "level", "logger", "message"} for entry in entries)
    for level, logger, text in (
        ("INFO", "batchwell", "ready at grpc://"),
        ("WARNING", "batchwell", "KeyError: 'a bug'"),
        ("WARNING", "library", "from a library"),
        ("WARNING", "py.warnings", "from warnings"),
        ("INFO", "stdout", "from print"),
        ("WARNING", "stderr", r"from C \xff"),
    ):
        assert any(
            (each["level"], each["logger"]) == (level, logger) and text in each["message"]
            for each in entries
        ), (text, entries)


def test_the_last_words_follow_the_format():
    result = run_batchwell("serve", "missing.yaml", BATCHWELL_LOG_FORMAT="json")
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["level"]) == (1, "ERROR") and "missing" in entry["message"]
    result = run_batchwell("serve", "missing.yaml", BATCHWELL_LOG_FORMAT="xml")
    assert result.returncode and "plain" in result.stderr


@pytest.mark.parametrize("command", [["serve"], ["worker", "--redis=redis://127.0.0.1"]])
def test_the_flag_sets_the_format_and_overrules_the_variable(command):
    def last_words(flag, **variables):
        result = run_batchwell(*command, "missing.yaml", f"--log-format={flag}", **variables)
        assert result.returncode == 1
        return result.stderr

    assert "missing.yaml" in json.loads(last_words("json"))["message"]
    assert last_words("plain", BATCHWELL_LOG_FORMAT="json").startswith("error: ")
    assert "use plain or json" in last_words("xml")


def test_a_file_name_cannot_forge_a_line_of_the_plain_log(fleet, tmp_path):
    folder = write_files(tmp_path / "photos", {f"{CODES}.png": png()})
    entry = {"source": {"type": "folder", "path": str(folder)}, "recipe": {"type": "image"}}
    file, redis = write_pipelines(tmp_path, it=entry), fleet.redis()
    gateway = fleet.gateway(file, redis.url, 1)
    write_files(folder, {f"{CODES}.png": png(width=99)})
    with pytest.raises(batchwell.Error, match=r"\\x1b\[2J"):
        Loader(gateway.grpc, "it", 1).peek()
    wait_until(lambda: "forged" in gateway.log)
    assert "\x1b" not in gateway.log and "\n2000-01-01" not in gateway.log


SPELT_OUT = r'\x1b[2J\n2000-01-01 00:00:00 INFO forged "x.png'


def test_check_spells_out_a_file_name(tmp_path):
    file = write_pipelines(tmp_path, it=awkward_photos(tmp_path / "photos"))
    result = run_batchwell("check", file)
    assert result.returncode == 0 and f"bad sample: {SPELT_OUT} (" in result.stdout
    entry = {"source": {"type": "folder", "path": CODES}, "recipe": {"type": "image"}}
    result = run_batchwell("check", write_pipelines(tmp_path, it=entry))
    assert result.returncode == 1 and r"\x1b[2J" in result.stderr
    assert "\n2000-01-01" not in result.stderr


def test_the_loader_spells_out_a_bad_samples_name(fleet, tmp_path):
    gateway = fleet.gateway(write_pipelines(tmp_path, it=awkward_photos(tmp_path / "photos")))
    with pytest.warns(BadSampleWarning) as caught:
        ((_, info),) = Loader(gateway.grpc, "it", 5, with_info=True)
    assert str(caught.pop(BadSampleWarning).message).startswith(f"{SPELT_OUT} is a bad sample")
    assert [bad.name for bad in info.bad] == [f"{CODES}.png"]
    with pytest.raises(batchwell.Error, match="max_bad") as failure:
        list(Loader(gateway.grpc, "it", 5, max_bad=0))
    assert SPELT_OUT in str(failure.value)
