
// Input handling: buttons, links and keyboard shortcuts.
const BRACKET_BY_CODE = {BracketLeft: "[", BracketRight: "]"};
const SLICE_STEP_BY_KEY = {ArrowUp: -1, ArrowDown: 1};

function runAction(button) {
  const {action, suggestion} = button.dataset, item = button.closest("li");
  if (action === "reviewed") {
    if (submitDrafts()) enqueueCorrection({action});
  } else if (!item) {
    if (action === "add") addAtCrosshair();
    else enqueueCorrection({action, suggestion});
  } else if (action === "accept") {
    if (submitItem(item, action)) selectNextOpenFinding(item);
  } else if (action === "reject") {
    item.querySelector("form")?.reset();
    enqueueCorrection({action}, item);
    selectNextOpenFinding(item);
  } else if (action !== "apply" || submitDraft(item)) {
    enqueueCorrection({action, suggestion}, item);
  }
}

function addAtCrosshair() {
  if (isCrosshairOnScreen()) return enqueueCorrection({action: "add", place: pendingCrosshair ?? cross});
  goTo(cross);
  showHint("Nothing was added: the crosshair was out of view. Check its position, then add the nodule again.");
}

// Return the list item that a shortcut applies to. If that is ambiguous or out of view, show it and return nothing.
function resolveShortcutTarget(key) {
  const selected = getSelectedItem(), hovered = findHoveredFinding();
  const isVisible = selected && isItemInView(selected);
  if (hovered && hovered !== selected) {
    selectItem(hovered);
    if (!isVisible) return hovered;
    showHint(`Nothing was changed. The nodule under the pointer (${hovered.dataset.label}) is now selected: press ${key} again to apply it there.`);
  } else if (!selected) {
    showHint("Nothing was changed: no nodule is selected. Click one, or press n.");
  } else if (isVisible || hovered) {
    return selected;
  } else {
    selectItem(selected);
    showHint(`Nothing was changed: the selected nodule (${selected.dataset.label}) was out of view. Press ${key} again to apply it there.`);
  }
}

// Return the shortcut that a keydown event stands for, or null if it belongs to the browser or to a form field.
function getShortcutKey(event) {
  const {key, code, altKey, ctrlKey, metaKey, shiftKey} = event;
  if (metaKey || event.isComposing || event.target.matches("select, [type=text]")) return null;
  // Many layouts need AltGr (reported as Ctrl+Alt on Windows) or Option for brackets.
  if (key === "[" || key === "]") return ctrlKey && !altKey ? null : key;
  if (altKey || ctrlKey || event.getModifierState("AltGraph")) return null;
  if (!/^\p{L}$/u.test(key)) return key;
  if (shiftKey) return null;
  // Non-Latin layouts use the physical key. Lower case covers Caps Lock.
  return /\p{Script=Latin}/u.test(key) ? key.toLowerCase() : BRACKET_BY_CODE[code] ?? code.replace("Key", "").toLowerCase();
}

function runShortcut(key, control) {
  if (!control?.href && !scan) return showHint(`The key ${key} was not applied: the scan is not open yet.`);
  if (isNavigationPending) return showHint(`The key ${key} was not applied: the next page opens when saving is complete.`);
  const isBlocked = key === "d" ? [...failedTargets].some(target => target !== "reviewed") : control?.href && failedTargets.size;
  if (isBlocked) return showHint("A correction was not saved. Repeat it, or press Esc to continue without it.");
  if (control) return control.click();
  const item = resolveShortcutTarget(key);
  if (!item) return;
  const button = item.querySelector(`[data-item-key=${key}]`);
  if (button) button.click();
  else showHint(`Nothing was changed: the key ${key} does not apply to the selected entry (${item.dataset.label}).`);
}

document.addEventListener("keydown", event => {
  if (event.key === "Escape") {
    if (panel.contains(event.target.form ?? null)) event.target.form.reset();
    event.target.blur();
    return dismissMessages();
  }
  if (event.key === "Enter" && event.repeat) return event.preventDefault();
  const key = getShortcutKey(event);
  const control = [...document.querySelectorAll("[data-key]")].find(element => element.dataset.key === key && element.offsetParent);
  if (key in SLICE_STEP_BY_KEY && scan) scroll(pointedAt, SLICE_STEP_BY_KEY[key]);
  else if (!control && key !== "a" && key !== "r") return;
  else if (!event.repeat || control?.dataset.step || control?.dataset.zoom) runShortcut(key, control);
  event.preventDefault();
});

document.addEventListener("click", event => {
  const button = event.target.closest("button"), item = event.target.closest("li"), link = event.target.closest("a");
  const {action, step, zoom: factor} = button?.dataset ?? {};
  if (!scan) return;
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    navigateAfterSaving(link.href);
  } else if (action) {
    // After the first click of a double click, another finding's button can be under the pointer.
    if (event.detail < 2) runAction(button);
    else showHint("The double click was applied once.");
  } else if (step) selectAdjacentItem(Number(step));
  else if (factor) zoomBy(Number(factor));
  else if (item && !event.target.closest("form")) selectItem(item);
});

// A mouse click acknowledges a failed save. Shortcuts do not, because they may have been typed before it was reported.
document.addEventListener("click", event => event.detail && failedTargets.clear(), {capture: true});

document.querySelector("#views").addEventListener("imageclick", ({detail: {view, position, shiftKey}}) => {
  highlightItem(findItemAt(view, position, getItems()));
  if (shiftKey && view.isPrior) showHint("Nothing was added: add a nodule in the current scan, not in the prior.");
  else if (shiftKey) addAtCrosshair();
});

document.querySelector("#views").addEventListener("wheel", () => document.activeElement.blur(), {passive: true});

panel.addEventListener("submit", event => {
  event.preventDefault();
  if (submitItem(event.target.closest("li"), "edit")) document.activeElement.blur();
});

ask("state").then(state => {
  message.textContent = "";
  renderState(state);
  selectItem(getItems("[data-open]")[0] ?? getItems(".finding, .prior-only")[0]);
}, error => message.textContent = error.message);
