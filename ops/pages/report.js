// The replay report. DATA is the content of report.json.

const RANKER_LABELS = { served: "Trailcast", "visit counter": "Visit counter", "counter + Markov": "Counter + Markov", popular: "Nearby popular POIs" };
const EVENT_TYPE_LABELS = {
  visit: "Visits", late: "… of them late", app: "App usage", departure: "Departures", position: "Positions", stay: "Visits from positions",
  poi: "POI metadata", forget: "Erasures", retract: "Retractions", merge: "Merges", duplicate: "Dropped as duplicates", erased: "Dropped as erased",
  skipped: "Skipped",
};
const NO_TARGETS_MESSAGE = "No user has two visits, so no prediction was evaluated.";

// A metric whose cutoff exceeds the length of the recommendations would understate the model.
const LIST_LENGTH = DATA.top ?? 10;
const selectMetrics = (...metrics) => metrics.filter((metric) => Number(metric.split("@")[1]) <= LIST_LENGTH);
const ACCURACY_METRICS = selectMetrics("acc@1", "acc@5", "acc@10");
const MRR_METRICS = selectMetrics("mrr@10", "mrr@20").slice(-1);
const METRICS = [...ACCURACY_METRICS, ...selectMetrics("ndcg@5", "ndcg@10"), ...MRR_METRICS];
const RANKING = DATA.new ? DATA.discovery : DATA.accuracy;
const SCOPE = DATA.new ? "first visits in the last fifth" : "last fifth of the visits";

const formatMetricName = (metric) => metric.toUpperCase().replace("ACC", "Acc");
const formatMetric = (metric, value) => (ACCURACY_METRICS.includes(metric) ? formatPercent : formatDecimal)(value);
const formatPoints = (fraction) => (100 * fraction).toFixed(1).replace("-", "−");

function getBestBaseline({ served, ...baselines }, metric) {
  return served.targets ? Math.max(...Object.values(baselines).map((metrics) => metrics[metric])) : null;
}

function describeMargin({ baseline, metric, difference, interval: [low, high] }) {
  const sign = difference < 0 ? -1 : 1, bounds = [sign * low, sign * high].sort((a, b) => a - b).map(formatPoints);
  return `On the ${SCOPE}, Trailcast's ${formatMetricName(metric)} is ${formatPoints(sign * difference)} percentage points ` +
    `${sign < 0 ? "below" : "above"} the best baseline, ${RANKER_LABELS[baseline]} (95% interval: ${bounds.join(" to ")})` +
    (low <= 0 && high >= 0 ? ", which is not a significant difference." : ".");
}

function drawHeadline() {
  const endDate = DATA.timeline.length ? `, up to ${DATA.timeline.at(-1).time.slice(0, 10)} UTC` : "";
  setContent("summary", [
    DATA.files?.join(", "),
    `${formatQuantity(DATA.visits, "visit")} by ${formatQuantity(DATA.users, "user")} to ${formatQuantity(DATA.pois, "POI")}${endDate}`,
    DATA.freeze_at && `training frozen at ${DATA.freeze_at}`,
    DATA.known_time && "next visit times known",
    `recommendations of ${formatQuantity(LIST_LENGTH, DATA.new ? "unvisited POI" : "POI")}`,
  ].filter(Boolean).join(" · "));
  setContent("margin", DATA.margin ? describeMargin(DATA.margin) : []);
  setContent("tiles", [...ACCURACY_METRICS, ...MRR_METRICS].map((metric) =>
    createTile(`${formatMetricName(metric)}, last fifth`, formatMetric(metric, RANKING.served[metric]), `best baseline ${formatMetric(metric, getBestBaseline(RANKING, metric))}`)));
  for (const option of [...getElement("cutoff").options]) if (option.value > LIST_LENGTH) option.remove();
  // These sections score every visit, which lists of unvisited POIs are not meant to predict.
  for (const id of ["accuracy", "models", "kinds", "categories", "calibration"]) getElement(id).closest("section").hidden = DATA.new;
}

function drawRanking() {
  const { targets, users } = RANKING.served;
  if (!targets) return setContent("ranking", createPlaceholder(DATA.new ? "The last fifth has no first visit to a public POI." : NO_TARGETS_MESSAGE));
  setContent("ranking-note", `${formatQuantity(targets, "prediction")} for ${formatQuantity(users, "user")} (${SCOPE}), with 95% intervals clustered by user. `,
    DATA.new ? "Only first visits to public POIs count. The baseline ranks unvisited POIs by popularity and distance." : "The visit counter ranks a user's own POIs by their visits; Markov adds all users' transitions from the last POI.");
  const createCell = (metrics, metric) => {
    const isBest = Object.values(RANKING).every((other) => other[metric] <= metrics[metric]);
    const [low, high] = metrics.intervals[metric].map((value) => formatMetric(metric, value).replace("%", ""));
    return [createElement(isBest ? "b" : "span", {}, formatMetric(metric, metrics[metric])), " ", createElement("small", {}, `${low}–${high}`)];
  };
  const rows = Object.entries(RANKING).map(([ranker, metrics]) =>
    [createElement("span", { class: "fixed" }, RANKER_LABELS[ranker]), ...METRICS.map((metric) => createCell(metrics, metric))]);
  setContent("ranking", createTable(["", ...METRICS.map(formatMetricName)], rows, METRICS.length));
}

function drawBreakdowns() {
  const visitTypeRows = Object.entries(DATA.by_kind).map(([type, metrics]) => [
    createElement("span", { class: "fixed" }, capitalizeText(type)),
    formatCount(metrics.served.targets),
    ...ACCURACY_METRICS.map((metric) => [formatPercent(metrics.served[metric]), createAnnotation(formatPercent(getBestBaseline(metrics, metric)))]),
  ]);
  setContent("kinds", createTable(["", "Visits", ...ACCURACY_METRICS.map(formatMetricName)], visitTypeRows, 1 + ACCURACY_METRICS.length));
  const categoryRows = Object.entries({ poi: "Of the POI", app: "Of the app" }).map(([categoryType, name]) =>
    [name, formatPercent(DATA.categories[categoryType].served), formatPercent(DATA.categories[categoryType]["most frequent"])]);
  setContent("categories", createTable(["", "Trailcast", "Most frequent"], categoryRows, 2));
  setContent("timing", createTimingTable((target, isModel) => DATA.timing[target][isModel ? "served" : "user quantiles"]));
  const eventRows = Object.entries(EVENT_TYPE_LABELS).filter(([type]) => DATA.events?.[type]).map(([type, name]) => [name, formatCount(DATA.events[type])]);
  setContent("events", createTable(["Type", "Count"], [...eventRows, ["Trails", formatCount(DATA.trails)]]));
  const rejectedRows = Object.entries(DATA.rejected ?? {}).filter(([, count]) => count).sort((a, b) => b[1] - a[1]).map(([reason, count]) => [reason, formatCount(count)]);
  setContent("rejected", rejectedRows.length ? createTable(["Reason", "Records"], rejectedRows) : createPlaceholder("None."));
}

function drawCharts() {
  const buildPoints = (getValue) => DATA.timeline.map((point) => [Date.parse(point.time), getValue(point)]);
  const times = buildPoints(() => 0).map(([time]) => time), isShortRange = times.at(-1) - times[0] < 5 * 86_400_000;
  const formatX = (time) => new Date(time).toISOString().slice(0, isShortRange ? 16 : 10).replace("T", " ");
  const metric = `acc@${getElement("cutoff").value}`;
  drawLineChart("accuracy", [
    { name: RANKER_LABELS.served, style: "model", points: buildPoints((point) => point.served[metric]) },
    { name: RANKER_LABELS["visit counter"], style: "baseline", points: buildPoints((point) => point["visit counter"][metric]) },
  ], { formatX, formatY: formatShortPercent, height: 220, emptyMessage: NO_TARGETS_MESSAGE });
  let maxVersion = 0;  // A point has the model version of its last recommendation, which may be an older one.
  drawLineChart("models", [{ name: "Model", style: "model", points: buildPoints((point) => (maxVersion = Math.max(maxVersion, point.model))) }],
    { formatX, height: 230, minStep: 1, emptyMessage: NO_TARGETS_MESSAGE });

  const { bins, error } = DATA.calibration;
  setContent("calibration-note", "Hit rate of the top POI, by its score.", bins.length ? ` The mean gap is ${formatPercent(error)}.` : "");
  drawLineChart("calibration", [
    { name: "Hit rate", style: "model", points: bins.map((bin) => [bin.score, bin.hit]) },
    { name: "Ideal", style: "baseline", points: bins.length ? [[0, 0], [1, 1]] : [] },
  ], { formatX: formatShortPercent, formatY: formatShortPercent, height: 170, emptyMessage: NO_TARGETS_MESSAGE });
}

drawHeadline();
drawRanking();
drawBreakdowns();
drawCharts();
addEventListener("resize", drawCharts);
getElement("cutoff").addEventListener("change", drawCharts);
