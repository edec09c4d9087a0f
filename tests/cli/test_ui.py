"""`tensorhold ui`, as a process and in a real browser."""

import base64
import contextlib
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image

from tests import needs
from tests.cluster import etcd
from tests.cluster.hosts import hosts
from tests.servers import COMMAND, Server

MARKUP = '<img src=x onerror="window.ran=1">&amp;{{7*7}}?#%2F'


def need_the_extra():
    for module in ("jinja2", "starlette", "uvicorn"):
        needs.module(module)


@contextlib.contextmanager
def ui(server, *options):
    need_the_extra()
    command = [*COMMAND, "ui", "--address", server.address, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 0
            assert len(process.stderr.readlines()) == 1  # its greeting, and so no traceback
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def url(server):
    with ui(server) as url:
        yield url


@pytest.fixture
def store(server):
    with server.connect() as store:
        store.delete_many(list(store))
        yield store


@pytest.fixture(scope="module")
def playwright():
    needs.module("playwright")
    needs.require(shutil.which("chromium"), "chromium")
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    with (
        sync_api.sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield browser, sync_api.expect


@pytest.fixture
def expect(playwright):
    return playwright[1]


@pytest.fixture
def page(playwright):
    """The page may have no error of script or policy, and may fetch nothing from anywhere else."""
    with playwright[0].new_page() as page:
        faults, hosts = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
    assert not faults
    assert len(hosts - {""}) <= 1


def panel(page, name):
    return page.locator(f"[data-panel={name}]")


def link(page, text):
    return page.get_by_role("link", name=text, exact=True)


def test_the_page_stays_on_loopback_and_names_its_extra(cli, monkeypatch):
    need_the_extra()
    assert "stays on loopback" in cli("ui", "--listen", "0.0.0.0:0", code=2)
    assert "Choose another port" in cli("ui", "--listen", cli.variables["TENSORHOLD_ADDRESS"], code=1)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.delitem(sys.modules, "tensorhold._cli.ui.web_server")
    assert "pip install 'tensorhold[ui]'" in cli("ui", code=1)


@pytest.mark.slow
def test_every_url_needs_the_token_and_none_takes_a_write(url, store, page):
    store.put("x", np.ones(3))
    base, query = url.split("/?")
    for path in (
        "/",
        "/memory",
        "/commits",
        "/cluster",
        "/panels/status",
        "/panels/names",
        "/panels/tensor",
        "/panels/holders",
    ):
        assert page.request.get(f"{base}{path}?{query}&name=x&page=%C2%B2").status == 200
        for wrong in ("", "token=", "token=%C3%A9", query[:-1]):
            assert page.request.get(f"{base}{path}?{wrong}").status == 403
        assert page.request.get(f"{base}{path}?{query}", headers={"Host": "rebound.test"}).status == 403
        assert page.request.post(f"{base}{path}?{query}").status == 405
    for path in ("/panels/stamp", "/panels/_info", "/static/%2E%2E/site.py"):
        assert page.request.get(f"{base}{path}?{query}").status == 404


@pytest.mark.slow
def test_a_hundred_thousand_names_are_browsed_paged_and_searched(url, store, page, expect):
    store.put_many({f"{n:06}": np.zeros(1, np.uint8) for n in range(100_000)}, prefix="rows/All/")
    store.put_many({f"{n:02}/x": np.zeros(1) for n in range(60)} | {"top": np.zeros((2, 3))}, prefix="mixed/")
    page.goto(url)
    names = panel(page, "names")
    expect(names.get_by_role("row", name="rows/")).to_contain_text("100,000 tensors")
    for text in ("rows/", "All/", "Next"):
        link(page, text).click()
    expect(names.locator("tbody a")).to_have_text([f"{n:06}" for n in range(50, 100)])
    link(page, "Last").click()
    expect(names).to_contain_text("99,951\N{EN DASH}100,000 of 100,000")
    page.get_by_role("searchbox").fill("all 07777")
    expect(names.locator("tbody a")).to_have_text([f"{n:06}" for n in range(100_000) if "07777" in f"{n:06}"])
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.goto(f"{url}&prefix=mixed/&page=2")
    expect(names.locator("tbody a")).to_have_text([*(f"{n}/" for n in range(50, 60)), "top"])


@pytest.mark.slow
def test_a_tensor_shows_its_statistics_histogram_and_channels_as_it_changes(url, store, page, expect):
    values = np.broadcast_to(np.float32([0, 2, 10])[:, None, None], (3, 96, 96)).copy()
    values[0, 0, 0] = np.nan
    tensor = store.put("image", values, layout="CHW")
    tensor.diff.fill_(5)
    page.goto(url)
    link(page, "image").click()
    stats, finite = page.locator(".stats dd"), values[np.isfinite(values)].astype(float)
    expect(stats).to_have_text(["0", "10", f"{finite.mean():.5g}", f"{finite.std():.5g}", "1", "0"])
    bins = [title.split()[0] for title in page.locator(".histogram title").all_text_contents()]
    assert bins == [f"{count:,}" for count in np.histogram(finite, len(bins))[0]]
    picture = Image.open(io.BytesIO(base64.b64decode(page.locator(".planes").get_attribute("src").split(",")[1])))
    assert [picture.getpixel((x, 50))[0] for x in (50, 150, 250)] == [0, 51, 255]
    assert page.locator(".planes").evaluate("image => image.decode().then(() => image.naturalWidth)") == picture.width
    tensor.add_(1)
    expect(stats.first).to_have_text("1")
    link(page, "Gradient").click()
    expect(stats.first).to_have_text("5")
    store.delete("image")
    expect(panel(page, "tensor")).to_contain_text("there is no tensor named 'image'")
    expect(panel(page, "names")).to_contain_text("The store is empty")


@pytest.mark.slow
def test_any_tensor_can_be_shown(url, store, page):
    odd = [np.zeros((0, 3)), np.float32(1), np.array([["a", "b"]]), np.ones((2, 2), complex), np.full((2, 2), np.nan)]
    odd += [np.eye(3, dtype=bool), np.uint64([0, 2**64 - 1]), np.float64([[-1e308, 1e308]]), np.ones((1, 70_000))]
    for name, values in enumerate(odd):
        store.put(str(name), values)
        response = page.request.get(url.replace("/?", f"/panels/tensor?name={name}&"))
        assert f'<h1 class="name">{name}</h1>' in response.text()


@pytest.mark.slow
def test_names_and_metadata_stay_text_in_every_panel(url, store, page, expect):
    name, shown = f"{MARKUP}/\x1b\u202e{MARKUP}", rf"{MARKUP}/\x1b\u202e{MARKUP}"
    view = store.put(name, np.ones(1 << 20)).view()
    store.put(name, np.array([MARKUP]), metadata={MARKUP: "</dd><script>window.ran=1</script>"})
    page.goto(url)
    link(page, f"{MARKUP}/").click()
    link(page, shown.partition("/")[2]).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(shown)
    expect(page.locator(".metadata > *")).to_have_text([MARKUP, "</dd><script>window.ran=1</script>"])
    page.get_by_role("searchbox").fill(MARKUP)
    for tab, names in [("Tensors", ["names"]), ("Memory", ["usage", "holders"]), ("Commits", ["commits"])]:
        link(page, tab).click()
        for each in names:
            expect(panel(page, each)).to_contain_text(MARKUP)
        assert (page.locator("main img").count(), page.evaluate("window.ran")) == (0, None)
    page.goto(f"{url}&{urlencode({'name': MARKUP})}")
    expect(panel(page, "tensor")).to_contain_text(MARKUP)  # in an error
    del view


@pytest.mark.slow
def test_memory_is_shown_by_device_prefix_and_holder(url, store, page, expect):
    store.create("models/a/w", 3 << 20, "uint8")
    view = store.create("old", 5 << 20, "uint8").view()
    store.delete("old")
    page.goto(url.replace("/?", "/memory?"))
    expect(panel(page, "devices")).to_contain_text(re.compile(r"3\.0 MiB held by names.*5\.0 MiB in old values", re.S))
    expect(panel(page, "holders").get_by_role("row", name=str(os.getpid()))).to_contain_text(
        re.compile(r"old\s+view\s+5\.0 MiB")
    )
    link(page, "models/").click()
    expect(panel(page, "usage").get_by_role("row", name="models/a/")).to_contain_text("3.0 MiB")
    del view
    expect(panel(page, "holders")).to_contain_text("Nothing keeps")


@pytest.mark.slow
def test_commits_appear_as_they_happen_and_the_names_follow_a_restart(server, url, store, page, expect):
    page.goto(url.replace("/?", "/commits?"))
    newest = panel(page, "commits").locator("tbody tr").first
    store.put_many({str(n): np.ones(1) for n in range(9)}, prefix="p/")
    expect(newest).to_contain_text(re.compile(r"wrote\s+p/0.*9 in all", re.S))
    store.delete("p/3")
    expect(newest).to_contain_text(re.compile(r"deleted\s+p/3"))
    link(page, "Tensors").click()
    expect(panel(page, "names")).to_contain_text("8 tensors")
    server.kill()
    server.start()
    store.put("after/x", np.ones(1))
    expect(panel(page, "names").locator("tbody a")).to_have_text(["after/"])


@pytest.mark.slow
def test_a_limited_token_s_page_shows_only_its_names_until_it_is_revoked(server, store, page, expect):
    store.put_many({"models/x": np.ones(1), "secret/x": np.ones(1)})
    with ui(server, "--token", store.create_token("guest", read_only=True, prefixes="models/")) as url:
        page.goto(url)
        expect(panel(page, "names").locator("tbody a")).to_have_text(["models/"])
        link(page, "Memory").click()
        expect(panel(page, "usage").locator("tbody a")).to_have_text(["models/"])
        store.revoke_token("guest")
        expect(page.get_by_role("alert")).to_contain_text("revoked")
    expect(page.locator("#gone")).to_be_visible()


@pytest.mark.slow
def test_the_page_says_when_the_server_is_silent_and_ctrl_c_still_ends_it(server, store, page, expect):
    store.put("x", np.ones(1))
    try:
        with ui(server) as url:
            page.goto(url.replace("/?", "/memory?"))
            expect(panel(page, "usage")).to_contain_text("x")
            server.freeze()
            expect(page.get_by_role("alert")).to_be_visible()
            server.thaw()
            expect(panel(page, "status")).to_contain_text("1 tensor")
            server.freeze()
            page.wait_for_timeout(1500)  # by when each panel has a call under way
    finally:
        server.thaw()


@pytest.mark.slow
def test_a_server_with_no_cluster_says_so(url, page, expect):
    page.goto(url)
    link(page, "Cluster").click()
    expect(panel(page, "cluster")).to_contain_text("--cluster")


@pytest.mark.cluster
def test_a_cluster_s_hosts_and_releases_are_shown_as_they_change(page, expect):
    needs.require(not etcd.missing(), etcd.missing())
    needs.module("aetcd")
    with etcd.Etcd() as engine, hosts(engine, (), (), ("--memory", "1M")) as (home, other, full), ui(home) as url:
        for follower in (other, full):
            follower.store.follow(f"{MARKUP}/", into="copy/")
        home.store.create(f"{MARKUP}/w", 4 << 20, "uint8")
        home.store.publish(f"{MARKUP}/", replicas=2)
        other.store.publish_part("shards/", {"a": np.ones(1)}, tag="t", part=0, parts=1)
        home.store.publish_part("shards/", {"b": np.ones(1)}, tag=MARKUP, part=1, parts=3)
        page.goto(url.replace("/?", "/cluster?"))
        members, releases = (page.locator(".card").nth(place).locator("tbody tr") for place in (0, 1))
        expect(members.filter(has_text=home.address)).to_contain_text("this server")
        expect(members.filter(has_text=other.address)).to_contain_text(f"{MARKUP}/ into copy/ 1 up to date")
        expect(members.filter(has_text=full.address)).to_contain_text(re.compile("needs.*1 behind", re.S))
        expect(releases.first).to_contain_text(f"{MARKUP}/ 1 4.0 MiB 2")
        expect(panel(page, "cluster")).to_contain_text(f"shards/ {MARKUP} lacks 2 of its 3 parts: 0, 2")
        other.kill()
        expect(members).to_have_count(2)
        expect(releases.locator(".tag")).to_have_text(["1 of 2", "lost"])


@pytest.mark.slow
def test_the_page_follows_the_colour_scheme(url, page):
    page.goto(url)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        grey = np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("L")).mean()
        assert grey > 200 if scheme == "light" else grey < 50
