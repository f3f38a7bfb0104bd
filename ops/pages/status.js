// The status page's tiles and charts, from status.json.

const REFRESH_MS = 2000;
const STATUS_TIMEOUT_MS = 5000;
const RATE_WINDOW_SECONDS = 10;
const LAG_STYLES = { intake: "baseline", worker: "model", learner: "accent" };
const OUTCOME_LABELS = { applied: "Applied", duplicate: "Duplicates", erased: "Of erased users", rejected: "Rejected", skipped: "Skipped", lost: "Lost before they were read" };
let latestStatus = null;

const formatTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");
const buildPoints = (getValue) => latestStatus.samples.map((sample, index, samples) => [sample.time, getValue(sample, samples[index - 1]) ?? null]);
const createRateGetter = (counterName) => (current, previous) => previous && Math.max(current[counterName] - previous[counterName], 0) / (current.time - previous.time);
const createBadge = (isHealthy, text) => createElement("span", { class: `pill ${isHealthy ? "good" : "bad"}` }, text);
const createCode = (text) => createElement("code", {}, text);

// Returns null for a token that a header cannot carry.
function buildTokenHeaders() {
  const token = getElement("token").value.trim();
  if (/[^!-~]/.test(token)) return null;
  return token ? { Authorization: `Bearer ${token}` } : {};
}

function formatDuration(seconds) {
  const [unitSeconds, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([unitSeconds]) => seconds >= 2 * unitSeconds) ?? [1, "s"];
  return `${Math.max(Math.round(seconds / unitSeconds), 0)} ${unit}`;
}

function describeScoredModels({ accuracy_model_number: { oldest, newest } }) {
  return oldest === newest ? `model ${newest}` : `models ${oldest} to ${newest}`;
}

function describeAccuracyScope(current, metrics) {
  const predictionCount = metrics.accuracy_window_predictions[""], { newest } = metrics.accuracy_model_number;
  if (!predictionCount) return "";
  return `The latest ${formatQuantity(predictionCount, "prediction")}, made by ${describeScoredModels(metrics)}${newest ? "" : " (untrained)"}; ` +
    `last scored ${formatDuration(current.time - metrics.accuracy_timestamp_seconds[""])} ago.` +
    (current.model > newest ? ` Model ${current.model} is now served, and none of its predictions has been scored yet.` : "");
}

function drawNotices({ roles, problems, has_input: hasInput, publish_command: publishCommand, topic, broker }) {
  setContent("roles", Object.entries(roles).map(([role, isReady]) => createBadge(isReady, `${role} ${isReady ? "ready" : "not ready"}`)));
  setContent("problems", Object.entries(problems).map(([name, cause]) => createElement("p", {}, createElement("b", {}, `${capitalizeText(name)}: `), `${cause}.`)));
  const nextStep = getElement("next-step");
  if (hasInput !== false) return nextStep.replaceChildren();
  if (broker == null) return nextStep.replaceChildren(createElement("p", {}, createElement("b", {}, "No event has arrived yet. "), "Enter the API token below to see where to send events."));
  if (nextStep.textContent.includes(publishCommand)) return;  // Replacing the command would clear the reader's selection.
  nextStep.replaceChildren(
    createElement("p", {}, createElement("b", {}, "No event has arrived yet. "), "Publish a file with ", createCode(publishCommand), "."),
    createElement("p", {}, "Or write JSON events to the topic ", createCode(topic), " on ", createCode(broker), ", or post them to ", createCode("/v1/events"), "."));
}

function createBacklogTile(backlog) {
  if (!backlog) return createTile("Backlog", "–", "not available from Kafka");
  const stages = ["intake", "worker", "backfill"].filter((stage) => backlog[stage]);
  return createTile("Backlog", (backlog.is_estimate ? "≈" : "") + formatCount(backlog.intake + backlog.worker + backlog.backfill),
    stages.length ? `events: ${stages.map((stage) => `${stage} ${formatCompact(backlog[stage])}`).join(", ")}` : "no event is waiting");
}

function drawTiles({ samples, metrics, backlog }) {
  const current = samples.at(-1), isScored = metrics.accuracy_window_predictions[""] > 0;
  // Workers count events at checkpoints, so the rate over one sampling interval fluctuates.
  const rateStart = samples.findLast((sample) => sample.time <= current.time - RATE_WINDOW_SECONDS) ?? samples.at(-2);
  const createAccuracyTile = (k) => createTile(isScored ? `Acc@${k}, ${describeScoredModels(metrics)}` : `Acc@${k}`,
    formatPercent(current.accuracy[`${k}/model`]), `visit counter ${formatPercent(current.accuracy[`${k}/counter`])}`);
  setContent("tiles",
    createTile("Events applied", formatCount(metrics.input_records.applied), `${formatCompact(createRateGetter("events")(current, rateStart))} per second`),
    createBacklogTile(backlog),
    createTile("Trails since start", formatCompact(current.trails), formatQuantity(current.answers, "recommendation")),
    createTile("Served model", formatCount(current.model), current.model_time ? `published ${formatDuration(current.time - current.model_time)} ago` : current.model === 0 ? "untrained" : ""),
    createAccuracyTile(1),
    createAccuracyTile(10));
}

function drawCharts({ samples, metrics, is_scoring: isScoring }) {
  const current = samples.at(-1), k = getElement("cutoff").value;
  setContent("accuracy-scope", describeAccuracyScope(current, metrics));
  drawLineChart("accuracy", [
    { name: "Trailcast", style: "model", points: buildPoints((sample) => sample.accuracy[`${k}/model`]) },
    { name: "Visit counter", style: "baseline", points: buildPoints((sample) => sample.accuracy[`${k}/counter`]) },
  ], { formatX: formatTime, formatY: formatShortPercent, height: 180, emptyMessage: isScoring ? "No worker of this instance has scored a prediction since it started." : "Scoring is disabled." });
  drawLineChart("models", [{ name: "Model", style: "model", points: buildPoints((sample) => sample.model) }], { formatX: formatTime, height: 200, minStep: 1 });
  const driftAlarmCount = metrics.drift_alarms_total[""];
  getElement("models").append(createElement("div", { class: "legend" },
    createElement("span", {}, `Rejected candidates: ${formatCount(metrics.models_total.refused)}`),
    createElement("span", driftAlarmCount ? { class: "bad" } : {}, `Drift alarms: ${formatCount(driftAlarmCount)}`)));
  drawLineChart("throughput", [
    { name: "Events", style: "model", points: buildPoints(createRateGetter("events")) },
    { name: "Trails", style: "accent", points: buildPoints(createRateGetter("trails")) },
  ], { formatX: formatTime, height: 170, minStep: 1 });
  const roles = Object.entries(LAG_STYLES).filter(([role]) => samples.some((sample) => role in sample.lag));
  drawLineChart("lag", roles.map(([role, style]) => ({ name: role, style, points: buildPoints((sample) => sample.lag[role]) })),
    { formatX: formatTime, height: 170, minStep: 1 });
}

function describeSource({ topic, partition, offset }) {
  if (topic == null) return offset == null ? "HTTP request" : `HTTP request, event ${offset}`;
  return offset == null ? topic : `${topic}, partition ${partition}, offset ${offset}`;
}

function drawTables({ metrics, rejections, broker }) {
  const outcomeRows = Object.entries(OUTCOME_LABELS).filter(([outcome]) => outcome in metrics.input_records)
    .map(([outcome, label]) => [label, formatCount(metrics.input_records[outcome])]);
  setContent("outcomes", outcomeRows.length ? createTable(["Outcome", "Records"], outcomeRows) : createPlaceholder("Available once this instance's intake or worker is ready."));

  const httpCount = Object.values(metrics.http_rejected_events_total).reduce((total, count) => total + count, 0);
  setContent("rejected-note", "From the input topics, and from this instance's API.",
    httpCount ? ` The API has rejected ${formatQuantity(httpCount, "event")} since it started; those never became input records.` : "");
  const rejectionRows = rejections.map((rejection) => [rejection.detail, ...[rejection.reason, rejection.field ?? "–"].map((text) => createElement("span", { class: "fixed" }, text)),
    describeSource(rejection), createElement("span", { class: "fixed" }, `${formatDuration(latestStatus.samples.at(-1).time - rejection.time)} ago`)]);
  setContent("rejected", rejectionRows.length ? createTable(["Detail", "Reason", "Field", "Source", "Time"], rejectionRows, 0)
    : createPlaceholder(broker == null ? "Enter the API token below to see them." : "None."));

  setContent("timing", createTimingTable((target, isModel) => {
    const key = `${isModel ? "model" : "user"}/${target}`;
    return key in metrics.time_loss && { loss: metrics.time_loss[key], coverage: metrics.time_coverage_ratio[key] };
  }));
  const { "10/model": modelAccuracy, "10/popular": baselineAccuracy } = metrics.discovery_accuracy_ratio;
  setContent("discovery", modelAccuracy == null ? "" : `New POIs: Acc@10 on first visits is ${formatPercent(modelAccuracy)}, against ${formatPercent(baselineAccuracy)} for nearby popular POIs.`);
}

function drawStatus() {
  if (latestStatus?.samples.length) for (const draw of [drawTiles, drawCharts, drawTables]) draw(latestStatus);
}

async function refreshStatus() {
  try {
    latestStatus = await (await fetch("status.json", { headers: buildTokenHeaders() ?? {}, signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) })).json();
    getElement("token").hidden = !latestStatus.requires_token;
    drawNotices(latestStatus);
  } catch {
    setContent("roles");
    setContent("problems", createElement("p", {}, "The service is not responding. These values are outdated."));
  }
  setTimeout(refreshStatus, REFRESH_MS);
  drawStatus();
}

refreshStatus();
addEventListener("resize", drawStatus);
getElement("cutoff").addEventListener("change", drawStatus);
