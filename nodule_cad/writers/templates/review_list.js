
// The list of findings: selection, hit testing, and drafts (values that were typed but not yet submitted).
const panel = document.querySelector("#panel"), hint = document.querySelector("#hint");
const MIN_HIT_RADIUS_MM = 3;
const getItems = (selector = "li") => [...panel.querySelectorAll(selector)];
const getItemById = id => getItems().find(item => item.dataset.id === id);
const getSelectedItem = () => panel.querySelector(".chosen");
const getCenter = item => JSON.parse(item.dataset.place);
const getHitRadius = item => Math.max(item.dataset.diameter / 2, MIN_HIT_RADIUS_MM);

function showHint(text) {
  hint.textContent = text;
}

// Select `item`, or nothing if it is undefined, without moving the crosshair.
function highlightItem(item) {
  getSelectedItem()?.classList.remove("chosen");
  item?.classList.add("chosen");
  if (innerWidth > 736) item?.scrollIntoView({block: "nearest"});
  highlightOutline(item?.dataset.id);
  showHint("");
}

function selectItem(item) {
  highlightItem(item);
  if (item) goTo(getCenter(item));
}

function selectAdjacentItem(step) {
  const items = getItems(), index = items.indexOf(getSelectedItem());
  selectItem(items.at((index < 0 && step < 0 ? -1 : index + step) % items.length));
}

function selectNextOpenFinding(current) {
  selectItem(getItems("[data-open]")[0] ?? current);
}

// Return the one of `items` that `view` displays at `position`: the smallest outline there, or else the nearest center.
function findItemAt(view, position, items) {
  const outlinedIds = findOutlineIdsAt(view, position);
  const [outlined] = items.filter(item => outlinedIds.includes(item.dataset.id)).sort((a, b) => a.dataset.diameter - b.dataset.diameter);
  const getDistance = item => Math.hypot(...getCenter(item).map((value, axis) =>
    Math.max(Math.abs(value - position[axis]) - (axis === AXES[view.plane][2] ? view.displayed.halfThickness : 0), 0)));
  return outlined ?? items.filter(item => getDistance(item) <= getHitRadius(item)).sort((a, b) => getDistance(a) - getDistance(b))[0];
}

function findHoveredFinding() {
  return hover?.view.displayed && findItemAt(hover.view, getDisplayedPosition(hover.view, hover.event), getItems(".finding, .rejected"));
}

// Whether the crosshair is on screen and within the extent of `item`, so that the views intersect it.
function isItemInView(item) {
  const center = getCenter(item), radius = item.dataset.diameter / 2;
  const [low, high] = scan.noduleBounds[item.dataset.id] ?? [-radius, radius].map(offset => center.map(value => value + offset));
  const isWithinBounds = cross.every((value, axis) => {
    const margin = Math.max(scan.steps[axis] / 2, axis === AXES[pointedAt.plane][2] ? pointedAt.displayed?.halfThickness ?? 0 : MIN_HIT_RADIUS_MM);
    return low[axis] - margin <= value && value <= high[axis] + margin;
  });
  return isWithinBounds && isCrosshairOnScreen();
}

const isEdited = field => field.options ? !field.selectedOptions[0].defaultSelected : field.value !== field.defaultValue;
const getEditedFields = item => [...item.querySelectorAll("[name]")].filter(isEdited);
const getDraftItems = () => getItems().filter(item => getEditedFields(item).length);
const readDraft = item => Object.fromEntries(getEditedFields(item).map(field => [field.name, field.value]));

// Return whether the form of `item` is valid. If it is not, select the item and point at the invalid field.
function validateDraft(item) {
  const form = item.querySelector("form");
  if (!form || !getEditedFields(item).length) return true;
  form.elements.solid_mm.required = form.elements.texture.value === "part-solid";
  if (form.checkValidity()) return true;
  selectItem(item);
  return form.reportValidity();
}

// Make the edited values of `item` its form's defaults, so that they are submitted once.
function clearDraft(item) {
  for (const field of getEditedFields(item)) {
    const value = field.value;
    if (field.options) for (const option of field.options) option.defaultSelected = option.value === value;
    else field.defaultValue = value;
  }
  item.classList.remove("draft");
}

function markDrafts() {
  for (const item of getItems()) item.classList.toggle("draft", getEditedFields(item).length > 0);
}

// Replace the list, and keep the selection, the drafts and the focus. `unsavedDrafts` are [item, draft] pairs to restore too.
function renderState(state, unsavedDrafts = []) {
  const selectedId = getSelectedItem()?.dataset.id, focused = document.activeElement;
  const drafts = [...unsavedDrafts, ...getDraftItems().map(item => [item, readDraft(item)])];
  const focusedId = focused.name && focused.closest("li")?.dataset.id, {selectionStart, selectionEnd} = focused;
  scan = state;
  panel.innerHTML = state.panel;
  tools.prior.closest("label").hidden = !state.hasPrior;
  getItemById(selectedId)?.classList.add("chosen");
  for (const [item, draft] of drafts.filter(([, draft]) => Object.keys(draft).length)) {
    const fields = getItemById(item.dataset.id)?.querySelector("form")?.elements;
    if (fields) for (const [name, value] of Object.entries(draft)) fields[name].value = value;
    else showHint(`The values typed for ${item.dataset.label} were not saved: it is no longer a finding.`);
  }
  markDrafts();
  const field = focusedId && getItemById(focusedId)?.querySelector(`[name=${focused.name}]`);
  if (field) {
    field.focus({preventScroll: true});
    field.setSelectionRange?.(selectionStart, selectionEnd);
  }
  if (cross) draw();
  else goTo(state.bounds[0].map((low, axis) => (low + state.bounds[1][axis]) / 2));
}

panel.addEventListener("input", ({target}) => {
  target.form.elements.solid_mm.required = false;
  markDrafts();
  showHint(target.validity.patternMismatch && /[^\d.,]/.test(target.value) ? "A size is a number in mm. Shortcuts are off in this field: Enter saves it, and Esc discards it." : "");
});

// A list that kept the focus after a choice by mouse would take the next shortcut, such as r for "RUL", as another choice.
let isPointerInput = false;
for (const type of ["pointerdown", "keydown"]) panel.addEventListener(type, () => isPointerInput = type === "pointerdown");
panel.addEventListener("change", ({target}) => isPointerInput && target.options && target.blur());
panel.addEventListener("reset", ({target}) => target.closest("li").classList.remove("draft"));
