// The table of each section: filtering, sorting and ticking cells.
const PRINTED_WIDTH = 940; // of a landscape A4 or Letter page, in pixels

function later(action, delay) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, delay);
  };
}

// The labels that match as many of the words as go together. So "muon adamw" finds both, and
// "muon adamw bf16" finds the bf16 cells of both.
function matching(labels, text) {
  const words = [...new Set(text.toLowerCase().split(/[\s,]+/).filter(Boolean))];
  if (!words.length) return labels.map(() => true);
  const found = labels.map((label) => {
    const own = words.filter((word) => label.toLowerCase().includes(word));
    return own.filter((word) => !own.some((other) => other !== word && other.includes(word)));
  });
  const sets = [...new Map(found.map((own) => [own.join(" "), own])).values()];
  const beaten = (own) => sets.some((set) => set.length > own.length && own.every((word) => set.includes(word)));
  return found.map((own, i) => words.includes(labels[i].toLowerCase()) || (own.length > 0 && !beaten(own)));
}

class Section {
  constructor(element, group) {
    this.element = element;
    this.group = group;
    this.id = element.id;
    this.name = element.querySelector("h2").firstChild.textContent.trim();
    this.form = element.querySelector("form");
    this.table = element.querySelector("table.cells");
    this.charts = [...element.querySelectorAll("figure")].map((figure) => new Chart(figure, this));
    this.ranked = [...this.table.tBodies].map((body, i) => (
      { body, record: group.cells[i], tick: body.querySelector("input") }
    ));
    this.lines = this.ranked;

    this.table.addEventListener("click", (event) => this.click(event.target));
    this.table.addEventListener("change", () => this.update());
    this.form.addEventListener("change", () => this.update());
    this.form.addEventListener("input", later(() => this.update(), 150));
    this.form.addEventListener("submit", (event) => event.preventDefault());
    this.form.querySelector(".clear").onclick = () => this.restore({});
  }

  get state() {
    const ticked = this.ranked.filter((line) => line.tick.checked).map((line) => line.record.label);
    return { fields: Object.fromEntries(new FormData(this.form)), ticked, order: this.order, focus: this.focus };
  }

  restore({ fields = {}, ticked = [], order = null, focus = "" }) {
    this.form.reset();
    for (const field of this.form.elements) if (fields[field.name]) field.value = fields[field.name];
    for (const { tick, record } of this.ranked) tick.checked = ticked.includes(record.label);
    this.focus = focus;
    this.sort(order);
  }

  click(target) {
    const heading = target.closest("th");
    if (heading?.scope === "col") {
      // A heading sorts up, then down, then returns to the ranking.
      const sign = this.order?.column === heading.cellIndex ? this.order.sign : 0;
      this.sort(sign < 0 ? null : { column: heading.cellIndex, sign: sign ? -1 : 1 });
    } else if (heading && target.type !== "checkbox") {
      const about = heading.parentElement.nextElementSibling;
      about.hidden = !about.hidden;
      heading.querySelector("button").setAttribute("aria-expanded", !about.hidden);
    }
  }

  // Missing values stay last.
  sort(order) {
    const before = this.lines;
    this.order = order;
    this.lines = [...this.ranked];
    this.table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    if (order) {
      const { column, sign } = order;
      this.table.rows[0].cells[column]?.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const value = (line) => parseFloat(line.body.rows[0].cells[column]?.dataset.value);
      this.lines.sort((a, b) => {
        if (!column) return sign * a.record.label.localeCompare(b.record.label, "en", { numeric: true });
        return isNaN(value(a)) - isNaN(value(b)) || sign * (value(a) - value(b)) || 0;
      });
    }
    if (this.lines.some((line, i) => line !== before[i])) for (const { body } of this.lines) this.table.append(body);
    this.update();
  }

  highlight(label) {
    this.focus = this.focus === label ? "" : label;
    this.update();
  }

  update() {
    const { lines, form, group } = this;
    const { words, memory, unit, picked } = form.elements;
    const axes = [...form.querySelectorAll(".axis")];
    const limit = memory.value === "" ? null : Math.round(memory.value * unit.value);
    const named = matching(lines.map((line) => line.record.label), words.value);
    lines.forEach(({ body, record, tick }, i) => {
      body.hidden =
        !named[i] ||
        axes.some((axis, j) => axis.value && Number(axis.value) !== record.filters[j]) ||
        (limit !== null && (record.needed ?? Infinity) > limit) ||
        (picked.value !== "" && !tick.checked);
    });
    const listed = lines.filter((line) => !line.body.hidden);
    const ticked = lines.filter((line) => line.tick.checked);
    const cells = (ticked.length ? ticked : listed).map((line) => line.record);
    const labels = new Set(cells.map((record) => record.label));
    const whole = !ticked.length && listed.length === lines.length;
    const race = group.race.filter((rule) => whole || labels.has(rule.label));

    picked.hidden = !ticked.length && !picked.value;
    this.element.querySelector("output").textContent =
      `${listed.length} of ${lines.length} cells` + (ticked.length ? `; the charts show the ${ticked.length} ticked` : "");
    this.element.querySelector(".within").textContent =
      limit === null ? "" : `The answer within ${memory.value} ${unit.selectedOptions[0].text}: ${this.answer(limit)}`;
    remember();
    redraw(this.charts, { sources: { cells, race }, ticked: ticked.length > 0, focus: this.focus });
  }

  // The answers were worked out with the report, as `optlab recommend --memory` would.
  answer(limit) {
    if (!this.group.cells.some((record) => (record.needed ?? Infinity) <= limit)) return "none fits.";
    return this.group.within.findLast(([size]) => size <= limit)?.[1] ?? "optlab recommend --memory names the best.";
  }

  fitToPaper() {
    this.table.style.width = "min-content";
    this.table.style.setProperty("--fit", Math.min(1, PRINTED_WIDTH / this.table.offsetWidth));
    this.table.style.width = "";
  }
}

const sections = [...document.querySelectorAll(".group")].map((element, i) => new Section(element, data.groups[i]));

// Kept in the browser's history, so that Back and Reload bring the same view.
const remember = later(() => history.replaceState(sections.map((section) => section.state), ""), 0);
addEventListener("hashchange", remember);

document.addEventListener("click", ({ target }) => {
  if (target.matches(".more")) {
    target.parentElement.hidden = true;
    target.parentElement.nextElementSibling.hidden = false;
  }
  if (target.matches(".copy")) {
    // navigator.clipboard is missing from a page that is served over plain HTTP.
    getSelection().selectAllChildren(target.nextElementSibling);
    if (document.execCommand("copy")) {
      getSelection().removeAllRanges();
      target.textContent = "Copied";
      setTimeout(() => (target.textContent = "Copy"), 2000);
    }
  }
});

addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll(".printed")) details.open = true;
  for (const section of sections) section.fitToPaper();
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const setTheme = (dark) => (root.dataset.theme = dark ? "dark" : "light");
document.querySelector(".theme").onclick = () => setTheme(root.dataset.theme !== "dark");
prefersDark.onchange = () => setTheme(prefersDark.matches);
setTheme(prefersDark.matches);

sections.forEach((section, i) => section.restore(history.state?.[i] ?? {}));
addEventListener("resize", later(() => sections.forEach((section) => section.update()), 200));
