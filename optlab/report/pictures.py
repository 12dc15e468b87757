"""The report's charts as files: a PDF with one on each page, or one PNG or SVG sheet of them."""

import io
import math
from collections.abc import Sequence
from textwrap import wrap
from typing import Any
from xml.etree import ElementTree

import vl_convert

from optlab.analysis.comparison import Comparison
from optlab.errors import InputError, suggest
from optlab.report import charts, findings
from optlab.report.text import visible

_SVG = "http://www.w3.org/2000/svg"
_MARGIN = 16
_SUBTITLE_WIDTH = 85
_PNG_SCALE = 3
"""About 300 pixels an inch for a chart as wide as a page's text."""
_MOST_PIXELS = 40e6


def draw(comparison: Comparison, format: str, names: Sequence[str] = ()) -> bytes:
    """Every group's charts, or those with these names, as `pdf`, `png` or `svg`."""
    pictures = [vl_convert.vegalite_to_svg(spec) for spec in _specs(comparison, names)]
    if format == "pdf":
        return _pages(pictures)
    sheet, area = _sheet(pictures)
    if format == "svg":
        return sheet.encode()
    return vl_convert.svg_to_png(sheet, scale=min(_PNG_SCALE, math.sqrt(_MOST_PIXELS / area)))


def _specs(comparison: Comparison, names: Sequence[str]) -> list[dict[str, Any]]:
    found = {group: charts.standalone_specs(group) for group in comparison.groups if group.ok}
    known = dict.fromkeys(name for specs in found.values() for name in specs)
    if not known:
        raise InputError(f"{comparison.name}: no cell is ok, so there is no chart to draw.")
    for name in names:
        if name not in known:
            raise InputError(
                f"--chart: these results have no chart '{name}'. {suggest(name, known)}"
            )
    return [
        _with_heading(specs[name], findings.heading(group))
        for group, specs in found.items()
        for name in dict.fromkeys(names or specs)
        if name in specs
    ]


def _with_heading(spec: dict[str, Any], heading: str) -> dict[str, Any]:
    """Away from the report, a chart must say which results it shows."""
    lines = [
        *wrap(visible(heading), _SUBTITLE_WIDTH),
        *spec["title"]["subtitle"],
    ]
    return spec | {"title": spec["title"] | {"subtitle": lines}}


def _pages(pictures: Sequence[str]) -> bytes:
    from pypdf import PdfWriter

    writer, out = PdfWriter(), io.BytesIO()
    for picture in pictures:
        writer.append(io.BytesIO(vl_convert.svg_to_pdf(picture)))
    writer.write(out)
    return out.getvalue()


def _sheet(pictures: Sequence[str]) -> tuple[str, float]:
    """The pictures in rows on a white sheet, and its area."""
    parts = [ElementTree.fromstring(picture) for picture in pictures]
    across = math.ceil(math.sqrt(len(parts) / 2))
    width = top = 0.0
    for start in range(0, len(parts), across):
        row, left = parts[start : start + across], 0.0
        for part in row:
            part.attrib |= {"x": str(left + _MARGIN), "y": str(top + _MARGIN)}
            left += float(part.attrib["width"]) + _MARGIN
        width = max(width, left + _MARGIN)
        top += max(float(part.attrib["height"]) for part in row) + _MARGIN
    size = {"width": f"{width:.0f}", "height": f"{top + _MARGIN:.0f}"}
    sheet = ElementTree.Element("svg", size, xmlns=_SVG)
    ElementTree.SubElement(sheet, "rect", size, fill="white")
    for index, part in enumerate(parts):
        sheet.append(_nested(part, f"chart{index}-"))
    return ElementTree.tostring(sheet, encoding="unicode"), width * (top + _MARGIN)


def _nested(picture: ElementTree.Element, prefix: str) -> ElementTree.Element:
    """The picture in the sheet's namespace, with ids that no other picture has."""
    for element in picture.iter():
        element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
        for key, value in element.items():
            if key == "id":
                element.set(key, prefix + value)
            elif value.startswith("url(#"):
                element.set(key, value.replace("#", f"#{prefix}", 1))
    return picture
