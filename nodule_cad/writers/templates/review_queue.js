
// The queue of corrections. Each is bound to its list item when the reader gives it, and they are saved in order.
const ACTION_NAMES = {accept: "Accept", reject: "Reject", add: "Add", edit: "Change", apply: "Apply", resolve: "Resolved", undo: "Undo", reviewed: "Mark as reviewed"};
// `failedTargets` holds the item IDs, or for the whole exam the actions, whose failure the reader has not acknowledged.
const queue = [], failedTargets = new Set();
let queueResult = Promise.resolve(true), pointerRelease, isNavigationPending = false;

const getTarget = ({request, item}) => item?.dataset.id ?? request.action;

function dismissMessages() {
  failedTargets.clear();
  message.textContent = hint.textContent = "";
}

// `request.place` may be a promise. `draft` holds the form values to save with the request.
function enqueueCorrection(request, item, draft = {}) {
  if (failedTargets.size) showHint("");
  else dismissMessages();
  if (item) {
    delete item.dataset.open;
    item.dataset.pending = ACTION_NAMES[request.action];
  }
  queue.push({request, item, draft, crosshair: pendingCrosshair ?? cross});
  if (document.body.ariaBusy !== "true") queueResult = processQueue();
}

// Queue `action` with the values typed for `item`. Return false if they are invalid.
function submitItem(item, action) {
  if (!validateDraft(item)) return false;
  const draft = readDraft(item);
  clearDraft(item);
  enqueueCorrection({action}, item, draft);
  return true;
}

const submitDraft = item => !getEditedFields(item).length || submitItem(item, "edit");
const submitDrafts = () => getDraftItems().every(validateDraft) && getDraftItems().every(submitDraft);

function parseDraft(draft) {
  const entries = Object.entries(draft).filter(([, value]) => value);
  return Object.fromEntries(entries.map(([name, value]) => [name, name.endsWith("_mm") ? Number(value.replace(",", ".")) : value]));
}

async function postCorrection({request, item, draft}, state) {
  const place = item ? state.centers[item.dataset.id] : await request.place;
  if (item && !place) throw new Error("The nodule is no longer in the list.");
  // An edit accepts the finding too, and only an edit settles an uncertain lobe.
  const changes = parseDraft(draft), action = Object.keys(changes).length ? "edit" : request.action;
  const body = JSON.stringify({...request, action, place, changes, version: state.version});
  return ask("corrections", {method: "POST", headers: {"Content-Type": "application/json"}, body});
}

// Save the queue, then render the result. Resolve to whether every correction was saved.
async function processQueue() {
  document.body.ariaBusy = "true";
  let state = scan, added;
  const unsaved = [];
  while (queue.length) {
    const correction = queue[0], knownIds = state.findingIds;
    try {
      state = await postCorrection(correction, state);
      queue.shift();
      if (failedTargets.delete(getTarget(correction)) && !failedTargets.size) message.textContent = "";
      if (correction.request.action === "add") added = {id: state.findingIds.find(id => !knownIds.includes(id)), crosshair: await correction.crosshair};
    } catch (error) {
      // Later corrections may depend on this one, such as an undo or a sign-off, so they are cancelled.
      state = await ask("state").catch(() => state);
      unsaved.push(...queue.splice(0));
      reportUnsaved(unsaved, error);
    }
    // Replacing a button between pointerdown and pointerup would swallow the click.
    if (!queue.length) await pointerRelease;
  }
  renderState(state, unsaved.map(({item, draft}) => [item, draft]));
  if (added?.id && added.crosshair === cross && !hasFocusedField()) selectItem(getItemById(added.id));
  document.body.ariaBusy = "false";
  return !unsaved.length;
}

const hasFocusedField = () => document.activeElement.matches("#panel [name]");

function reportUnsaved(corrections, error) {
  const names = corrections.map(({request, item}) => ACTION_NAMES[request.action] + (item ? ` (${item.dataset.label})` : ""));
  for (const correction of corrections) failedTargets.add(getTarget(correction));
  message.textContent = `Not completed: ${names.join(", ")}. ${error.message}`;
}

async function navigateAfterSaving(url) {
  if (!submitDrafts()) return;
  isNavigationPending = true;
  const isSaved = document.body.ariaBusy !== "true" || await queueResult;
  isNavigationPending = false;
  if (isSaved) location.assign(url);
}

panel.addEventListener("pointerdown", ({target}) => {
  if (!target.closest("select")) pointerRelease = new Promise(resolve => {
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, () => setTimeout(resolve), {once: true});
  });
});
addEventListener("beforeunload", event => {
  if (queue.length || getDraftItems().length) event.preventDefault();
});
