"""Opening an HTML report in a real browser, with no network."""

from contextlib import contextmanager

import pytest
from support.programs import require_program

DRAWN = "html[data-theme]:not([data-drawing])"
LABELS = "tbody:not([hidden]) th button"
DESKTOP, PHONE = {"width": 1280, "height": 900}, {"width": 390, "height": 800}

# What sticks out of the page, or out of its card.
_OVERFLOWING = """() => [
  ...(document.documentElement.scrollWidth > innerWidth ? ["the page"] : []),
  ...[...document.querySelectorAll(".card")]
    .filter((card) => card.scrollWidth > card.clientWidth || card.offsetHeight > 4000)
    .map((card) => card.dataset.figure ?? card.className),
  ...[...document.querySelectorAll("figure:not(.map) .chart:not([hidden]) > svg")]
    .filter((svg) => svg.getAttribute("width") > svg.parentElement.clientWidth + 1)
    .map((svg) => svg.closest("figure").dataset.figure),
]"""


@contextmanager
def chromium():
    program = require_program("chromium", "chromium-browser", "google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, path, **options):
    """The page, which must write nothing to the console and ask for no other file."""
    with browser.new_context(offline=True, **options) as context:
        context.set_default_timeout(120_000)
        page, faults = context.new_page(), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        own = (path.as_uri(), "blob:", "data:")
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.goto(path.as_uri())
        assert overflowing(page) == []
        assert page.locator(".chart svg").count() == page.locator("figure").count()
        yield page
        page.wait_for_selector(DRAWN)
        assert faults == []


def overflowing(page):
    page.wait_for_selector(DRAWN)
    return page.evaluate(_OVERFLOWING)


def chart_text(page, name):
    """The words in a chart and its legend."""
    page.wait_for_selector(DRAWN)
    return page.locator(f"[data-figure={name}] :is(text, .legend > *):visible").all_text_contents()
