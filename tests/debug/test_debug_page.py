"""The page of `brograph ir --html`, used in headless Chromium as a person would use it."""

import itertools
import os
import re
import shutil

import numpy as np
import pytest
from selenium import webdriver

import brograph as bg
from brograph.debug.html import graph_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
DRIVER = shutil.which("chromedriver")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --disable-dev-shm-usage --window-size=1400,900"
)

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs Chromium and chromedriver")


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, path):
        self.driver.get(path.as_uri())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        (element,) = self.all(selector)
        return element

    def texts(self, selector):
        return self._each(selector, "each.textContent")

    def rectangles(self, selector):
        return self._each(selector, "each.getBoundingClientRect().toJSON()")

    def _each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((each) => {expression})"
        return self.driver.execute_script(script, selector)


@pytest.fixture(scope="module")
def driver():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    # Chromium refuses to start its sandbox as root.
    for flag in [*FLAGS.split(), *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as started:
        yield started


@pytest.fixture
def page(driver):
    yield Page(driver)
    # A script's error shows here, and so does any request, since the page's policy refuses them all.
    assert driver.get_log("browser") == []


@pytest.fixture
def show(page, tmp_path):
    def call(function, *specs, title="model"):
        with bg.options(eager=True):
            graph = bg.compile(function, *specs).graph
        (tmp_path / "page.html").write_text(graph_page(graph, title), "utf-8")
        page.open(tmp_path / "page.html")

    return call


def overlap(first, second):
    return all(
        first[low] < second[high] and second[low] < first[high] for low, high in (("left", "right"), ("top", "bottom"))
    )


def test_a_source_line_leads_to_its_kernel_and_its_code(command, page, tmp_path):
    assert command("ir", "model.py:block", "--input", "x=float32[8,16]", "--html", "page.html").status == 0
    page.open(tmp_path / "page.html")
    assert page.texts("#source h3") == ["model.py"]
    assert page.texts(".kernel .title") == ["0: matmul kernel", "1: rows kernel"]
    assert page.one('[data-line="12"]').text.endswith("return hidden / total")

    page.one('[data-line="12"]').click()
    assert page.texts(".kernel.selected .title") == ["1: rows kernel"]
    assert page.texts("#details .reason")[0] == "Not fused: matmul and rows need different loops."
    assert any(" = divide(" in text for text in page.texts(".node.marked title"))
    page.one('[data-tab="llvm"]').click()
    symbol = re.search(r"define i64 @(bg_rows_\w+)", page.one("#details").text)[1]
    page.one('[data-tab="asm"]').click()
    assert f"{symbol}:" in page.one("#details").text

    page.one('[data-tab="fusion"]').click()
    page.one("#details .boundary button").click()
    assert page.one("#heading").text == "0: matmul kernel model.py:10"
    page.all('.kernel[data-kernel="1"] .node')[0].click()
    assert page.one("#heading").text == "1: rows kernel model.py:11"


def test_names_stay_text(page, show):
    names = ["</script><img src=x>", 'a"b', "<!--<script>", "{{ 1 + 1 }}&lt;"]
    specs = [bg.Spec((names[0],), "float32", name) for name in names]
    show(lambda *xs: sum(xs[1:], xs[0]), *specs, title=names[0])  # </script><img src=y>
    assert page.driver.title == f"{names[0]} - brograph"
    assert page.one("h1").text == names[0]
    assert page.texts(".node.read text:not(.faint)") == names
    assert page.one("button.line").text.endswith("# </script><img src=y>")
    assert (page.all("img"), len(page.all("script"))) == ([], 2)


def test_graphs_without_code_are_explained(page, show):
    show(lambda x: None, bg.Spec((2,), "float32"))
    assert page.one("#heading").text == "This graph needs no kernel."
    show(bg.custom_op(np.sort, lambda value: value), bg.Spec((2,), "float32"))
    page.one('[data-tab="asm"]').click()
    assert "calls a Python function" in page.one("#details").text


def test_two_thousand_nodes_stay_usable(page, show):
    weight = bg.asarray(np.ones((16, 16), "float32"))

    def deep(x):
        first = x = bg.softmax(x @ weight)
        for _ in range(200):
            x = bg.softmax(x + bg.tanh(x @ weight))
        return bg.erf(x * first)

    show(deep, bg.Spec((8, 16), "float32"))
    assert int(page.one("header .muted").text.split()[0]) >= 2000
    boxes = page.rectangles(".kernel > rect")
    assert len(boxes) == len(page.all(".entry")) > 400
    assert not any(itertools.starmap(overlap, itertools.combinations(boxes, 2)))
    # Only the selected kernel is open.
    assert len(page.all(".node")) == len(page.all(".selected .node")) > 0

    page.one("#search").send_keys("erf")
    assert page.one("#shown").text == f"1 of {len(boxes)}"
    (found,), (canvas,) = page.rectangles(".kernel.selected > rect"), page.rectangles("#canvas")
    assert overlap(found, canvas)
    assert page.one(".link.far.near").is_displayed()

    page.one("#expand").click()
    nodes = sorted(page.rectangles(".node rect"), key=lambda each: each["top"])
    assert len(nodes) > 2000
    assert min(each["height"] for each in nodes) > 12
    assert not any(overlap(node, other) for at, node in enumerate(nodes) for other in nodes[at + 1 : at + 20])
