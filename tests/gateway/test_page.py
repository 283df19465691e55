"""The page at /, in headless Chromium."""

import os
import shutil

import pytest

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
