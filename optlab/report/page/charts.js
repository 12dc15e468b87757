"use strict";
// Drawing, explaining and saving the charts. page.js decides which cells they get.
const data = JSON.parse(document.querySelector("script.data").textContent);
const root = document.documentElement;
const ROW = 18, NARROW_ROW = 32, LEAST_HEIGHT = 220, NARROW = 520, NEAR = 14;

const has = (value) => value != null && value !== "" && value !== false && value.length !== 0;
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

// These four mirror Chart.usable, Chart.choose, parameters and _legend in charts.py.
function usable(figure, records) {
  const seen = new Set();
  const isFirst = (record) => !seen.has(record[figure.distinct]) && seen.add(record[figure.distinct]);
  return records.filter((record) => figure.needs.every((key) => has(record[key])) && isFirst(record));
}

function choose(records, most) {
  if (most === null || records.length <= most) return records;
  const late = records.slice(most).filter((record) => record.baseline);
  return [...records.slice(0, most - late.length), ...late];
}

function parameters(records, focus) {
  return {
    labels: records.map((record) => record.label),
    lines: records.reduce((n, record) => Math.max(n, (record.column ?? "").split(" ").length), 1),
    focus: records.some((record) => record.label === focus) ? focus : "",
  };
}

function legendLayer(records) {
  const domain = records.map((record) => record.label);
  const legend = { symbolType: "stroke", symbolSize: 600, symbolStrokeWidth: 2 };
  const by = (key) => ({ field: "label", legend, scale: { domain, range: records.map((record) => record[key]) } });
  const encoding = { color: by("color"), strokeDash: by("dash") };
  return { transform: [{ filter: "false" }], mark: { type: "line", opacity: 1 }, encoding };
}

function embed(box, spec, records, focus, options) {
  const params = Object.entries(parameters(records, focus)).map(([name, value]) => ({ name, value }));
  const whole = structuredClone({ ...spec, params, datasets: { cells: records } });
  // Errors only: Vega warns of every layer without data, such as the crosses where nothing failed.
  return vegaEmbed(box, whole, { actions: false, renderer: "svg", mode: "vega-lite", logLevel: 1, ...options });
}

// Points may hide each other, so this lists every cell that has a point near the pointer.
const tooltip = document.querySelector(".tooltip");
function showTooltip(handler, event, item, value) {
  tooltip.hidden = !value;
  if (!value) return;
  const distance = (other) => Math.hypot(other.x - item.x, other.y - item.y);
  const near = item.mark.marktype === "symbol" ? item.mark.items.filter((x) => distance(x) <= NEAR) : [item];
  near.sort((a, b) => distance(b) - distance(a));
  const nearest = [...new Map(near.map((x) => [x.datum.label, x])).values()].sort((a, b) => a.y - b.y);
  const keys = Object.keys(value).filter((key) => nearest.some((x) => has(x.tooltip[key])));
  tooltip.replaceChildren();
  tooltip.insertRow().append(...keys.map((key) => create("th", { textContent: key })));
  for (const { tooltip: values, datum } of nearest.slice(0, 24)) {
    const row = tooltip.insertRow();
    row.style.setProperty("--cell", datum.color);
    for (const key of keys) row.insertCell().textContent = values[key];
  }
  if (nearest.length > 24) tooltip.insertRow().insertCell().textContent = `and ${nearest.length - 24} more`;
  const beside = (at, size, room) => Math.max(0, at + 12 + size < room ? at + 12 : at - 12 - size);
  tooltip.style.left = tooltip.style.top = 0;
  const { width, height } = tooltip.getBoundingClientRect();
  tooltip.style.left = `${beside(event.clientX, width, root.clientWidth)}px`;
  tooltip.style.top = `${beside(event.clientY, height, innerHeight)}px`;
}
addEventListener("scroll", () => (tooltip.hidden = true));

class Chart {
  constructor(element, section) {
    this.element = element;
    this.section = section;
    this.figure = data.figures[element.dataset.figure];
    this.box = element.querySelector(".chart");
    for (const button of element.querySelectorAll(".save button")) {
      button.onclick = () => this.save(button.value);
    }
  }

  async draw({ sources, ticked, focus }) {
    const { figure, element, box } = this;
    const rows = ["rows", "stacks"].includes(figure.kind);
    const ranked = this.section.group[figure.source];
    const chosen = new Set(choose(usable(figure, sources[figure.source]), ticked ? null : figure.most));
    // Only rows take the table's order, so a sort leaves the other charts and their legends alone.
    const records = rows ? [...chosen] : ranked.filter((record) => chosen.has(record));
    const all = usable(figure, ranked).length;
    const noun = figure.source === "race" ? "rules" : figure.distinct === "tuning" ? "tunings" : "cells";
    element.querySelector("figcaption b").textContent =
      records.length < all ? `Showing ${records.length} of ${all} ${noun}.` : "";
    const empty = !records.length;
    box.hidden = element.querySelector(".save").hidden = element.querySelector(".legend").hidden = empty;
    element.querySelector(".empty").hidden = !empty;
    element.classList.toggle("tall", rows && records.length > 28);
    if (empty) return;

    const values = parameters(records, focus);
    const width = figure.spec.width ? null : box.clientWidth;
    const shown = JSON.stringify([values, width]);
    if (shown === this.shown) return;
    // On a narrow page, a row's name goes above its bar, where it has room.
    const narrow = rows && width < NARROW;
    const height = rows && Math.max(records.length * (narrow ? NARROW_ROW : ROW), narrow ? 0 : LEAST_HEIGHT);
    if (this.view && width === this.width) {
      for (const [name, value] of Object.entries(values)) this.view.signal(name, value);
      if (height) this.view.height(height);
      await this.view.data("cells", structuredClone(records)).resize().runAsync();
    } else {
      this.view?.finalize();
      const above = { labelAlign: "left", labelPadding: -3, labelOffset: -13, labelLimit: width - 30 };
      const spec = {
        ...figure.spec,
        ...(width && { width: width - 10, autosize: { type: "fit-x" } }),
        ...(height && { height }),
        background: "transparent",
        config: { ...data.onPage, ...(narrow && { axisYDiscrete: above }) },
      };
      // The page has its own legend, which wraps and can be clicked.
      const patch = (compiled) => ({ ...compiled, legends: [] });
      ({ view: this.view } = await embed(box, spec, records, focus, { patch, tooltip: showTooltip }));
    }
    Object.assign(this, { records, shown, width, focus: values.focus });
    this.drawLegend();
  }

  drawLegend() {
    const { figure, records, view } = this;
    const key = (text, color, dash) => {
      const entry = create(dash ? "button" : "span");
      const line = `stroke="${color}" stroke-width="${dash ? 3 : 10}" stroke-dasharray="${dash ?? ""}"`;
      entry.innerHTML = `<svg width="${dash ? 26 : 10}" height="10"><path d="M0 5H26" ${line}/></svg>`;
      entry.append(text);
      return entry;
    };
    const cell = (record, text = record.label, dash = record.dash) => {
      const button = key(text, record.color, dash);
      button.title = "Highlight this cell";
      button.setAttribute("aria-pressed", record.label === this.focus);
      button.onclick = () => this.section.highlight(record.label);
      return button;
    };
    let entries = [];
    if (figure.kind === "lines") entries = records.map((record) => cell(record));
    if (figure.kind === "front") {
      const named = (name) => records.find((record) => record.label === name.replace(/^\d+ {2}/, ""));
      entries = view.scale("shape").domain().map((name) => cell(named(name), name, [1, 0]));
    }
    if (figure.kind === "stacks") {
      entries = view.scale("color").domain().map((part) => key(part, view.scale("color")(part)));
    }
    const legend = this.element.querySelector(".legend");
    const focused = [...legend.children].indexOf(document.activeElement);
    legend.replaceChildren(...entries);
    entries[focused]?.focus({ preventScroll: true });
  }

  async save(format) {
    const caption = this.element.querySelector("figcaption").textContent.trim();
    const { name } = this.section;
    const title = { text: `${name}: ${this.figure.title}`, subtitle: caption.match(/\S.{0,95}(?=\s|$)/g) };
    const spec = { width: 560, ...this.figure.spec, ...data.onPaper, title, padding: 14 };
    if (this.figure.kind === "lines") spec.layer = [legendLayer(this.records), ...spec.layer];
    const { view } = await embed(create("div"), spec, this.records, this.focus, { tooltip: false });
    const href = await view.toImageURL(format, format === "png" ? 2 : 1);
    view.finalize();
    create("a", { href, download: `${this.section.id}-${this.element.dataset.figure}.${format}` }).click();
  }
}

// One chart at a time, so that the page answers while it draws and two drawings never cross.
const waiting = new Map();
async function redraw(charts, choice) {
  for (const chart of charts) waiting.set(chart, choice);
  if (root.dataset.drawing) return;
  root.dataset.drawing = "yes";
  for (const [chart, latest] of waiting) {
    waiting.delete(chart);
    await chart.draw(latest).catch((error) => console.error(error));
    await new Promise((resume) => setTimeout(resume));
  }
  delete root.dataset.drawing;
}
