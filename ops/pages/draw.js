// Tables, tiles and charts. Strings are inserted only as text nodes.

const getElement = (id) => document.getElementById(id);
const DATA = JSON.parse(getElement("data").textContent);
const SVG_TAGS = new Set(["svg", "line", "path", "circle", "text", "title"]);

function createElement(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const setContent = (id, ...children) => getElement(id).replaceChildren(...children.flat());
const createPlaceholder = (message) => createElement("p", { class: "empty" }, message);
const createAnnotation = (text) => createElement("small", {}, ` ${text}`);

const createFormatter = (options) => (value) => (value == null ? "–" : value.toLocaleString("en", options));
const formatCount = createFormatter({ maximumFractionDigits: 0 });
const formatCompact = createFormatter({ notation: "compact", maximumSignificantDigits: 3 });
const formatRoundedPercent = createFormatter({ style: "percent", minimumFractionDigits: 1 });
const formatPercent = (value) => (value > 0 && value < 0.001 ? "<0.1%" : formatRoundedPercent(value));
const formatShortPercent = createFormatter({ style: "percent", maximumFractionDigits: 1 });
const formatDecimal = createFormatter({ minimumFractionDigits: 3 });
const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalizeText = (text) => text[0].toUpperCase() + text.slice(1);

function createTile(label, value, note) {
  return createElement("div", { class: "tile" }, createElement("span", {}, label), createElement("b", {}, value), createElement("small", {}, note));
}

// The last `numericColumnCount` columns are right-aligned. On a narrow screen, a table with more than three columns
// shows each row as a block of labeled cells.
function createTable(headers, rows, numericColumnCount = 1) {
  const createCell = (tag, content, column) =>
    createElement(tag, { class: column >= headers.length - numericColumnCount ? "numeric" : "", "data-label": headers[column] }, content);
  const createRow = (tag) => (cells) => createElement("tr", {}, cells.map((content, column) => createCell(tag, content, column)));
  return createElement("table", { class: headers.length > 3 ? "wide" : "" },
    createElement("thead", {}, createRow("th")(headers)), createElement("tbody", {}, rows.map(createRow("td"))));
}

// `getScores(target, isModel)` returns { loss, coverage }, or nothing if no such prediction was scored.
function createTimingTable(getScores) {
  const formatScore = (target, name, format) => [format(getScores(target, true)[name]), createAnnotation(format(getScores(target, false)?.[name]))];
  const rows = Object.entries({ next_visit: "Next visit", departure: "Departure" }).filter(([target]) => getScores(target, true))
    .map(([target, name]) => [name, formatScore(target, "loss", formatDecimal), formatScore(target, "coverage", formatPercent)]);
  return rows.length ? createTable(["", "Loss", "Coverage"], rows, 2) : createPlaceholder("No predicted time has been scored.");
}

function createLegend(items) {
  return createElement("div", { class: "legend" }, items.map(({ name, style }) => createElement("span", {}, createElement("i", { class: style }), name)));
}

// Returns the smallest value of the form {1, 2, 5} × 10^n that is at least `minimum`.
function roundUpStep(minimum) {
  const power = 10 ** Math.floor(Math.log10(minimum));
  return [1, 2, 5, 10].find((multiple) => multiple * power >= minimum) * power;
}

// Each series is { name, style, points: [[x, y], ...] }. A null y leaves a gap.
function drawLineChart(id, series, { formatX, formatY = formatCompact, height = 150, minStep = 0.01, emptyMessage = "No data yet." }) {
  const points = series.flatMap((item) => item.points);
  if (points.every(([, y]) => y == null)) return setContent(id, createPlaceholder(emptyMessage));
  const width = getElement(id).clientWidth, left = 42, bottom = height - 20;
  const xs = points.map(([x]) => x), minX = Math.min(...xs), rangeX = Math.max(...xs) - minX;
  const maxY = Math.max(minStep, ...points.map(([, y]) => y ?? 0));
  const step = roundUpStep(Math.max(maxY / (height > 150 ? 5 : 4), minStep)), stepCount = Math.ceil(maxY / step);
  const toX = (x) => left + (rangeX ? (x - minX) / rangeX : 0.5) * (width - left - 4);
  const toY = (y) => bottom - (y / (stepCount * step)) * (bottom - 8);

  const chart = createElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": series.map((item) => item.name).join(", ") });
  for (let tickIndex = 0; tickIndex <= stepCount; tickIndex++) {
    const y = toY(tickIndex * step);
    chart.append(createElement("line", { class: "grid", x1: left, x2: width, y1: y, y2: y }));
    chart.append(createElement("text", { x: left - 6, y: y + 4, "text-anchor": "end" }, formatY(tickIndex * step)));
  }
  for (const fraction of !rangeX ? [0.5] : width > 600 ? [0, 0.25, 0.5, 0.75, 1] : [0, 0.5, 1]) {
    const x = minX + fraction * rangeX, anchor = { 0: "start", 1: "end" }[fraction] ?? "middle";
    chart.append(createElement("text", { x: toX(x), y: height - 4, "text-anchor": anchor }, formatX(x)));
  }
  for (const { name, style, points: line } of series.toReversed()) {
    const pathCommands = line.map(([x, y], index) => (y == null ? "" : `${line[index - 1]?.[1] == null ? "M" : "L"}${toX(x)},${toY(y)}`));
    chart.append(createElement("path", { class: `series ${style}`, d: pathCommands.join("") }));
    line.forEach(([x, y], index) => {
      if (y == null) return;
      const markerAttributes = line[index + 1]?.[1] == null ? { class: `dot ${style}`, r: 3 } : { class: `hover-point ${style}`, r: 4 };
      chart.append(createElement("circle", { cx: toX(x), cy: toY(y), ...markerAttributes }, createElement("title", {}, `${name}: ${formatY(y)} at ${formatX(x)}`)));
    });
  }
  setContent(id, chart, series.length > 1 ? createLegend(series) : []);
}
