// The status page's user lookup.

const MAX_PLOTTED_VISITS = 20;
const MAX_TABLE_ROWS = 10;
const MAX_SHOWN_REASONS = 2;
const LOOKUP_TIMEOUT_MS = 20_000;  // Longer than the service waits for a worker, so that its own message is shown.
let pendingLookup = null;

const describePoi = (poi) => [getPoiLabel(poi), createAnnotation((poi.poi_categories ?? []).join(", "))];

// Returns { body } or { problem }, which is a message for the reader.
async function fetchJson(path, signal) {
  const headers = buildTokenHeaders();
  if (!headers) return { problem: "the API token must consist of ASCII letters, digits and punctuation" };
  try {
    const response = await fetch(path, { headers, signal });
    if (response.status === 401) {
      getElement("token").hidden = false;
      return { problem: "the API token is missing or invalid" };
    }
    if (response.ok) return { body: await response.json() };
    const body = await response.json().catch(() => null);
    return { problem: body?.error ?? `the service responded with status ${response.status}` };
  } catch {
    return { problem: signal.aborted ? `the service did not respond within ${LOOKUP_TIMEOUT_MS / 1000} s` : "the service is not responding" };
  }
}

function describeReason(reason, visits) {
  const otherPoi = getPoiLabel(visits.find((visit) => visit.poi === reason.poi) ?? reason);
  switch (reason.kind) {
    case "visited": return `visited ${formatQuantity(reason.visits, "time")}`;
    case "follows": return `followed ${otherPoi} ${formatQuantity(reason.count, "time")}`;
    case "usual_time": return `${formatQuantity(reason.visits, "visit")} around this time`;
    case "others_follow": return `others go here after ${otherPoi}`;
    case "similar": return `similar to ${otherPoi}`;
    case "popular": return formatQuantity(reason.visitors, "visitor");
    case "nearby": return `${formatDistance(reason.meters)} away`;
  }
}

function describePredictedTimes(recommendation) {
  return Object.entries({ departure_in: "Departure", next_visit_in: "Next visit" }).filter(([key]) => recommendation[key]).map(([key, name]) => {
    const [p10, p50, p90] = ["p10", "p50", "p90"].map((quantile) => formatDuration(recommendation[key][quantile]));
    return ` ${name}: about ${p50} after the latest arrival (80% interval: ${p10} to ${p90}).`;
  });
}

function drawUser(userState, { body: recommendation, problem }) {
  setContent("user-note");
  setContent("user-heading", `User ${userState.user}`);
  setContent("user-summary", `${formatQuantity(userState.visits.length, "recent visit")}; ${formatQuantity(userState.places.length, "distinct POI")}. `,
    problem ? `No prediction: ${problem}.` : [`Predicted by model ${recommendation.model}.`, ...describePredictedTimes(recommendation)]);
  getElement("user-view").hidden = false;
  const predictions = recommendation?.pois ?? [];
  drawMap(userState.visits.slice(-MAX_PLOTTED_VISITS), predictions);
  const createTimeCell = (visit) => createElement("span", { class: "fixed" }, visit.time.slice(0, 16).replace("T", " "));
  setContent("visits", createTable(["Latest visits", "Local time"], userState.visits.slice(-MAX_TABLE_ROWS).toReversed().map((visit) => [describePoi(visit), createTimeCell(visit)])));
  const createRankCell = (prediction, index) => [
    createElement("b", { class: "accent" }, `${index + 1}. `),
    ...describePoi(prediction),
    createElement("small", { class: "reasons" }, prediction.reasons.slice(0, MAX_SHOWN_REASONS).map((reason) => describeReason(reason, userState.visits)).join("; ")),
  ];
  const rows = predictions.map((prediction, index) => [createRankCell(prediction, index), formatProbability(prediction.score)]);
  setContent("predictions", problem ? [] : createTable(["Next POI", "Probability"], rows));
}

async function lookUpUser(event) {
  event.preventDefault();
  pendingLookup?.abort();
  const lookup = (pendingLookup = new AbortController()), timer = setTimeout(() => lookup.abort(), LOOKUP_TIMEOUT_MS);
  const user = getElement("user").value, path = `v1/users/${encodeURIComponent(user.toWellFormed())}`;
  getElement("user-view").hidden = true;
  setContent("user-note", `Loading user ${user}…`);
  const [userResult, recommendationResult] = await Promise.all(
    [path, `${path}/recommendations?top=${MAX_TABLE_ROWS}&details=true&explain=true`].map((url) => fetchJson(url, lookup.signal)));
  clearTimeout(timer);
  if (lookup !== pendingLookup) return;
  if (userResult.body) return drawUser(userResult.body, recommendationResult);
  setContent("user-note", createElement("span", { class: "bad" }, `No result for user ${user}: ${userResult.problem}.`));
}

getElement("look-up").addEventListener("submit", lookUpUser);
