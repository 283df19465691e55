"""The page at /, in headless Chromium."""

import os
import shutil

import pytest

from batchwell import Loader
from tests.harness.albums import Album
from tests.harness.batches import coco_entry
from tests.harness.image_sets import image_entry, png, write_files
from tests.harness.pictures import folder_entry, write_photos
from tests.harness.processes import run_batchwell
from tests.harness.toy import toy_entry, write_pipelines
from tests.harness.watching import MARKUP, awkward_photos, training

pytestmark = pytest.mark.slow


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    program = os.environ.get("BATCHWELL_TEST_CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or set BATCHWELL_TEST_CHROMIUM"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Nothing but loopback resolves, so the browser's own look-ups go nowhere.
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        opened = playwright.chromium.launch(executable_path=program, args=flags).new_page()
        opened.errors, opened.requests_made = [], []
        opened.on("pageerror", lambda error: opened.errors.append(error))
        opened.on("console", lambda line: "Policy" in line.text and opened.errors.append(line.text))
        opened.on("request", lambda request: opened.requests_made.append(request.url))
        opened.expect = lambda selector: expect(opened.locator(selector))
        yield opened
        assert opened.errors == []


def test_it_follows_the_verdict_and_outlives_a_restart(page, fleet, file):
    gateway = fleet.gateway(file)
    page.goto(gateway.http)
    page.expect("#verdict-title").to_have_text("Idle")
    page.expect("#pipelines").to_contain_text("100,000")
    page.expect("#workers").to_contain_text(gateway.status()["workers"][0]["id"])
    page.expect("#fields").to_contain_text("float32 (8, 3, 2, 2)")
    with training(gateway.grpc, step=0.05, options={"read_sleep": 0.05}):
        page.expect("#verdict-title").to_have_text("Bound by the workers")
        page.expect("#verdict-text").to_contain_text("Reading takes")
        page.expect("#trainers").to_contain_text(f":{os.getpid()}")
        page.expect("#rate").not_to_have_text("0")
    gateway.kill()
    page.expect("#problem").to_have_text("The gateway does not answer.")
    gateway.restart()
    page.expect("#problem").to_be_hidden()
    with training(gateway.http, step=0.1):
        page.expect("#verdict-title").to_have_text("Bound by the trainer")
    assert all(url.startswith((f"{gateway.http}/", "data:")) for url in page.requests_made)


def test_it_asks_for_the_token_and_keeps_text_as_text(page, fleet, tmp_path):
    entries = {MARKUP: awkward_photos(tmp_path / "photos"), "toy": toy_entry()}
    gateway = fleet.gateway(write_pipelines(tmp_path, **entries), BATCHWELL_TOKEN="open-sesame")
    assert gateway.get("/v1/preview?pipeline=toy").status_code == 401
    page.goto(gateway.http)
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    page.expect("#refusal").to_have_text("That token is wrong.")
    page.fill("#token", "open-sesame")
    page.press("#token", "Enter")

    page.expect("#pipelines").to_contain_text(MARKUP)
    page.expect("#samples").to_contain_text(f"{MARKUP}1.png")
    page.expect("#samples").to_contain_text("<script>caption</script> 猫")
    page.expect("#preview-notes").to_contain_text("is a bad sample")
    page.expect("#samples img >> nth=0").to_have_js_property("naturalWidth", 256)
    assert (page.locator("img").count(), page.locator("script").count()) == (5, 1)
    assert page.title() == "Batchwell"

    page.reload()
    page.select_option("#previewed", "toy")
    page.expect("#fields").to_contain_text("toy-")
    before = page.inner_text("#fields dd >> nth=2")
    page.click("#another")
    page.expect("#fields dd >> nth=2").not_to_have_text(before)
    assert not any("sesame" in url for url in page.requests_made) and "sesame" not in gateway.log


def test_the_preview_follows_the_data_and_the_gateway(page, fleet, tmp_path):
    folder = write_files(tmp_path / "photos", {"old.png": png(0)})
    entries = {"toy": toy_entry(), "photos": image_entry("folder", str(folder))}
    gateway = fleet.gateway(write_pipelines(tmp_path, **entries))
    page.goto(gateway.http)
    page.select_option("#previewed", "photos")
    page.expect("#samples").to_contain_text("old.png")

    moved = folder.rename(tmp_path / "moved")
    page.click("#another")
    page.expect("#preview-notes").to_contain_text("cannot read old.png")
    moved.rename(folder)
    page.expect("#samples").to_contain_text("old.png")

    gateway.kill()
    page.click("#another")
    page.expect("#preview-notes").to_contain_text("does not answer")
    (folder / "old.png").rename(folder / "new.png")
    write_pipelines(tmp_path, added=toy_entry(), **entries)
    gateway.restart()
    page.expect("#samples").to_contain_text("new.png")
    page.expect("#preview-notes").to_be_empty()
    page.expect("#previewed option").to_have_count(3)


def test_a_reload_and_then_a_broken_edit(page, fleet, tmp_path):
    album = Album(tmp_path / "album", 3)
    gateway = fleet.gateway(album.file)

    def reload():
        return run_batchwell("reload", gateway.http).returncode

    def cell(title):
        return page.expect(f"#pipelines tr:nth-child(2) td[data-title={title}]")

    page.goto(gateway.http)
    with Loader(gateway.grpc, "album", 2) as running:
        cell("Version").to_have_text(running.version)
        page.expect("#samples").to_contain_text("999.png")
        page.expect("#samples").not_to_contain_text("996.png")
        album.add(1)
        assert reload() == 0
        with Loader(gateway.grpc, "album", 2) as new:
            versions = f"{new.version} (+1 old)"
        cell("Version").to_have_text(versions)
        cell("Rows").to_have_text("4")
        page.expect("#samples").to_contain_text("996.png")
        page.expect("#standings").to_be_empty()

        album.write(-1, typo=album.entry(epochsize=3))
        assert reload() == 1
        page.expect("#standings").to_contain_text(
            "album keeps its version, since its reload failed"
        )
        page.expect("#standings p >> nth=0").to_contain_text("size")
        page.expect("#standings p >> nth=1").to_contain_text("typo is broken")
        cell("Version").to_have_text(versions)
        page.select_option("#previewed", "typo")
        page.expect("#preview-notes").to_contain_text("epoch_size")

        write_pipelines(album.folder, typo=album.entry())
        assert reload() == 0
        page.expect("#standings").to_have_text(
            "album: it is no longer in the pipelines file, so only running loaders get it"
        )
        page.expect("#pipelines").not_to_contain_text("broken")
        page.expect("#samples").to_contain_text("996.png")
        assert sum(len(batch["image"]) for batch in running) == 3


def test_versions_scans_and_errors(page, gateway):
    """The status is edited on its way, so that each state lasts until it has been seen."""
    fields = {}

    def edit(route):
        status = route.fetch().json()
        status["pipelines"][0] |= fields
        route.fulfill(json=status)

    page.route("**/v1/status", edit)
    page.goto(gateway.http)
    page.expect("#fields").to_contain_text("toy-")
    fields |= {"scanning": "40 of 90 files"}
    page.expect("#standings").to_have_text("toy is being scanned: 40 of 90 files")
    fields |= {"scanning": None, "error": "line 3 is wrong"}
    page.expect("#standings").to_contain_text("its reload failed: line 3 is wrong")
    assert sum("v1/preview" in url for url in page.requests_made) == 1

    fields |= {"version": None, "rows": None}
    page.expect("#preview-notes").to_have_text("No preview: line 3 is wrong")
    page.expect("#pipelines").to_contain_text("broken")
    page.expect("#fields").to_be_empty()
    for version in ("second", "third"):
        fields |= {"version": version, "old_versions": 2, "rows": 5, "error": None}
        page.expect("#preview-scope").to_contain_text(f"version {version}")
    page.expect("#pipelines").to_contain_text("third (+2 old)")
    page.unroute_all(behavior="ignoreErrors")


LONG = "imagenet-21k-winter-release-resized-and-deduplicated-v00"


@pytest.fixture(scope="module")
def showcase(module_fleet, tmp_path_factory, figures):
    folder = tmp_path_factory.mktemp("showcase")
    write_photos(folder / "images", [(64, 64)] * 20 + [(48, 96), (96, 48)], caption="word " * 120)
    entries = {
        f"{LONG}1": coco_entry(figures, size=96),
        f"{LONG}2": folder_entry("buckets", resolution=64, factor=8, leftovers="pad"),
    }
    return module_fleet.gateway(write_pipelines(folder, **entries))


def test_seeds_and_buckets_by_keyboard(page, showcase):
    page.goto(showcase.http)
    page.expect("#samples figcaption >> nth=0").to_contain_text(".jpg")
    page.select_option("#previewed", f"{LONG}2")
    page.expect("#samples").to_contain_text("more characters]")
    page.focus("#another")
    for seed in (1, 2):
        page.keyboard.press("Enter")
        page.expect("#preview-scope").to_contain_text(f"seed {seed}, bucket {seed + 1} of 3")
        page.expect("#another").to_be_focused()
    page.expect("#seed").to_have_value("2")
    for typed, place, text in (
        ("x", "notes", "whole number"),
        ("31", "scope", "seed 31, bucket 2"),
    ):
        page.fill("#seed", typed)
        page.press("#seed", "Enter")
        page.expect(f"#preview-{place}").to_contain_text(text)
    page.expect("#seed").to_be_focused()


@pytest.mark.parametrize("width", [390, 1280])
def test_long_names_are_whole_and_nothing_overflows(page, showcase, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    with training(showcase.grpc, f"{LONG}2", step=0.2):
        page.goto(showcase.http)
        page.expect("#trainers").to_contain_text(f":{os.getpid()}")
        page.expect("#samples img >> nth=0").to_be_visible()
        for name in ("1", "2"):
            page.select_option("#previewed", LONG + name)
            page.expect("#preview-scope").to_contain_text(LONG + name)
            page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
            overflowing = page.eval_on_selector_all(
                "html, .card, .scroll, td",
                "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)",
            )
            assert overflowing == []
            page.expect("#previewed :checked").to_have_text(
                f"imagenet-21k-w…deduplicated-v00{name}"
            )


def test_a_selection_outlasts_the_refresh(page, gateway):
    with training(gateway.grpc, step=0.05):
        page.goto(gateway.http)
        page.expect("#trainers").to_contain_text(f":{os.getpid()}")
        page.locator("#trainers tr >> nth=1").select_text()
        selected = page.evaluate("getSelection().toString()")
        for _ in range(2):
            page.expect("#workers").not_to_have_text(page.text_content("#workers"))
        assert "toy" in selected and page.evaluate("getSelection().toString()") == selected
        page.expect(".held").to_have_count(1)
        held = page.text_content("#trainers")
        page.click("h1")
        page.expect("#trainers").not_to_have_text(held)
