"use strict";
(() => {
  const data = JSON.parse(document.getElementById("data").textContent);
  const root = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const has = (value) => value != null && value !== "" && value !== false && value.length !== 0;
  const later = (action, delay) => {
    let timer;
    return () => {
      clearTimeout(timer);
      timer = setTimeout(action, delay);
    };
  };

  // As Figure.choose and with_data in charts.py.
  function choose(usable, most) {
    if (most === null || usable.length <= most) return usable;
    const late = usable.slice(most).filter((record) => record.baseline);
    return [...usable.slice(0, most - late.length), ...late];
  }

  async function draw(element, sources) {
    const figure = data.figures[element.dataset.figure];
    const usable = sources[figure.source].filter((r) => figure.needs.every((key) => has(r[key])));
    const records = choose(usable, figure.most);
    const box = element.querySelector(".chart");
    element.querySelector("figcaption span").textContent =
      records.length < usable.length ? `Showing ${records.length} of ${usable.length} cells.` : "";
    box.drawn?.finalize();
    if (!records.length) {
      box.textContent = "No cell in the table has this figure.";
      return;
    }
    const labels = [...new Set(records.map((record) => record.label))];
    const lines = records.reduce((n, r) => Math.max(n, (r.column ?? "").split(" ").length), 1);
    const timed = records.filter((record) => record.timed).map((record) => record.label);
    const fitted = { width: box.clientWidth - 10, autosize: { type: "fit-x" } };
    const spec = structuredClone({
      ...(figure.spec.width ? {} : fitted),
      ...figure.spec,
      background: "transparent",
      config: data[root.dataset.theme],
      datasets: { cells: records },
      params: Object.entries({ labels, lines, timed }).map(([name, value]) => ({ name, value })),
    });
    if (spec.autosize && spec.height.step) spec.height = spec.height.step * labels.length;
    const options = { actions: false, renderer: "svg", tooltip: { theme: root.dataset.theme } };
    box.drawn = await vegaEmbed(box, spec, { ...options, mode: "vega-lite" });
  }

  // One chart at a time, so that the page answers while it draws and two drawings never cross.
  const waiting = new Map();
  async function redraw(section, sources) {
    const idle = !root.dataset.drawing;
    for (const element of section.querySelectorAll("figure")) waiting.set(element, sources);
    if (!idle) return;
    root.dataset.drawing = "yes";
    for (const [element, latest] of waiting) {
      waiting.delete(element);
      await draw(element, latest).catch((error) => console.error(error));
      await new Promise((resume) => setTimeout(resume));
    }
    delete root.dataset.drawing;
  }

  function setUp(section, group) {
    const table = section.querySelector("table.cells");
    const search = section.querySelector("input");
    const selects = [...section.querySelectorAll("select")];
    const ranked = [...table.tBodies].map((body, i) => ({ body, record: group.cells[i] }));
    let lines = ranked;

    function update() {
      const words = search.value.toLowerCase().split(/\s+/);
      for (const { body, record } of lines) {
        const own = body.dataset.filters.split(" ");
        body.hidden =
          !words.every((word) => record.label.toLowerCase().includes(word)) ||
          selects.some((select, i) => select.value && select.value !== own[i]);
      }
      const cells = lines.filter((line) => !line.body.hidden).map((line) => line.record);
      section.querySelector("output").textContent = `${cells.length} of ${lines.length} cells`;
      redraw(section, { ...group, cells });
    }

    // A heading sorts up, then down, then returns to the ranking. Missing values stay last.
    function sort(heading) {
      const next = { ascending: "descending", descending: null };
      const now = heading.getAttribute("aria-sort");
      const order = now ? next[now] : "ascending";
      table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
      lines = [...ranked];
      if (order) {
        heading.setAttribute("aria-sort", order);
        const sign = order === "ascending" ? 1 : -1;
        const column = heading.cellIndex;
        const value = (line) => parseFloat(line.body.rows[0].cells[column]?.dataset.value);
        lines.sort((a, b) => {
          if (!column) return sign * a.record.label.localeCompare(b.record.label, "en", { numeric: true });
          return isNaN(value(a)) - isNaN(value(b)) || sign * (value(a) - value(b)) || 0;
        });
      }
      for (const line of lines) table.append(line.body);
      update();
    }

    table.addEventListener("click", (event) => {
      const heading = event.target.closest("th");
      if (heading?.scope === "col") sort(heading);
      if (heading?.scope === "row") {
        const about = heading.parentElement.nextElementSibling;
        about.hidden = !about.hidden;
        heading.querySelector("button").setAttribute("aria-expanded", !about.hidden);
      }
    });
    search.addEventListener("input", later(update, 150));
    for (const select of selects) select.addEventListener("change", update);
    return update;
  }

  const updates = [...document.querySelectorAll(".group")].map((s, i) => setUp(s, data.groups[i]));
  const updateAll = () => updates.forEach((update) => update());
  function setTheme(dark) {
    root.dataset.theme = dark ? "dark" : "light";
    updateAll();
  }
  document.getElementById("theme").onclick = () => setTheme(root.dataset.theme !== "dark");
  prefersDark.onchange = () => setTheme(prefersDark.matches);
  let width = innerWidth;
  addEventListener("resize", later(() => {
    if (width !== innerWidth) updateAll();
    width = innerWidth;
  }, 200));
  setTheme(prefersDark.matches);
})();
