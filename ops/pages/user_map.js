// The map of a user's recent visits and predictions.

const METERS_PER_DEGREE = 111_195;
const LABEL_WIDTH = 20, LABEL_HEIGHT = 17;

const getPoiLabel = (poi) => poi.name ?? poi.poi ?? "a removed POI";
const hasCoordinates = (poi) => poi.lat != null && poi.lon != null;
const formatProbability = (score) => (score < 0.001 ? "<0.1%" : score > 0.999 ? ">99.9%" : formatPercent(score));
const formatDistance = (meters) => (meters < 1000 ? `${formatCount(meters)} m` : `${formatCompact(meters / 1000)} km`);

// Returns [east, north] in meters from `origin`, wrapping longitude at the antimeridian.
function computeOffsetMeters(origin, poi) {
  const east = ((poi.lon - origin.lon + 540) % 360) - 180;
  return [east * Math.cos((origin.lat * Math.PI) / 180), poi.lat - origin.lat].map((degrees) => degrees * METERS_PER_DEGREE);
}

// Returns the point nearest to `marker` at which a label is inside the map and overlaps none of `labelPoints`.
function findLabelPoint(marker, labelPoints, width, height) {
  for (let distance = marker.r + 9; ; distance += 6) {
    for (let step = 0; step < 12; step++) {
      const x = marker.cx + distance * Math.cos((step * Math.PI) / 6), y = marker.cy - distance * Math.sin((step * Math.PI) / 6);
      const isInside = Math.min(x, width - x) > LABEL_WIDTH / 2 && Math.min(y, height - y) > LABEL_HEIGHT / 2;
      const isFree = labelPoints.every((other) => Math.abs(other.x - x) >= LABEL_WIDTH || Math.abs(other.y - y) >= LABEL_HEIGHT);
      if ((isInside && isFree) || distance > width) return { x, y };
    }
  }
}

function drawMap(visits, predictions) {
  const trail = visits.filter(hasCoordinates), pois = [...trail, ...predictions.filter(hasCoordinates)];
  if (!pois.length) return setContent("map", createPlaceholder("These POIs have no coordinates."));
  const width = getElement("map").clientWidth, height = 290, margin = 22;
  const [xs, ys] = [0, 1].map((axis) => pois.map((poi) => computeOffsetMeters(pois[0], poi)[axis]));
  const getRange = (values) => Math.max(Math.max(...values) - Math.min(...values), 100);
  const getMidpoint = (values) => (Math.max(...values) + Math.min(...values)) / 2;
  const scale = Math.min((width - 2 * margin) / getRange(xs), (height - 3 * margin) / getRange(ys));
  const projectPoi = (poi) => {
    const [x, y] = computeOffsetMeters(pois[0], poi);
    return { cx: width / 2 + (x - getMidpoint(xs)) * scale, cy: (height - margin) / 2 - (y - getMidpoint(ys)) * scale };
  };

  const map = createElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The user's trail and predictions" });
  if (trail.length) map.append(createElement("path", { class: "series trail model", d: `M${trail.map(projectPoi).map(({ cx, cy }) => `${cx},${cy}`).join("L")}` }));
  const latestVisit = visits.at(-1), labelPoints = [], rankLabels = [];
  predictions.forEach((prediction, index) => {
    if (!hasCoordinates(prediction)) return;
    const { cx, cy } = projectPoi(prediction), r = 4 + 16 * Math.sqrt(prediction.score);
    map.append(createElement("circle", { class: "prediction accent", cx, cy, r }, createElement("title", {}, `${getPoiLabel(prediction)}: ${formatProbability(prediction.score)}`)));
    const { x, y } = findLabelPoint({ cx, cy, r }, labelPoints, width, height - margin);
    labelPoints.push({ x, y });
    map.append(createElement("line", { class: "leader", x1: cx, y1: cy, x2: x, y2: y }));
    rankLabels.push(createElement("text", { class: "rank", x, y: y + 4, "text-anchor": "middle" }, `${index + 1}`));
  });
  for (const visit of trail) {
    map.append(createElement("circle", { class: "dot model", ...projectPoi(visit), r: visit === latestVisit ? 6 : 2.5 }, createElement("title", {}, getPoiLabel(visit))));
  }
  const scaleBarMeters = roundUpStep(40 / scale), scaleBarY = height - 6;
  map.append(...rankLabels,
    createElement("line", { class: "series baseline", x1: 0, x2: scaleBarMeters * scale, y1: scaleBarY, y2: scaleBarY }),
    createElement("text", { x: scaleBarMeters * scale + 6, y: scaleBarY + 4 }, formatDistance(scaleBarMeters)));
  setContent("map", map, createLegend([{ name: "Recent visits (latest enlarged)", style: "model" }, { name: "Predictions", style: "accent" }]));
}
