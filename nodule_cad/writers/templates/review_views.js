
// The slices. Every view shows the plane through the cross, and all places are LPS millimetres.
const tools = document.querySelector("#tools").elements, message = document.querySelector("#message");
const AXES = {axial: [0, 1, 2], coronal: [0, 2, 1], sagittal: [1, 2, 0]};  // Across, down and through.
const views = [...document.querySelectorAll(".view")].map(figure => ({
  figure, svg: figure.querySelector("svg"), plane: figure.dataset.plane, isPrior: "prior" in figure.dataset,
}));
let scan, cross, middle, zoom = 1, pointedAt = views[0], selectedOutlineId;
// `hover` is the last pointer event over a view. It is reset when the views move to another position without the pointer.
// `pendingCrosshair` is a promise of the crosshair's position while the depth of a click on a MIP is being resolved.
let hover, pendingCrosshair;

function onPage(view, place) {
  const [across, down] = AXES[view.plane];
  return [place[across], down === 2 ? -place[down] : place[down]];
}

function placeAt(view, event) {
  const {x, y} = new DOMPoint(event.clientX, event.clientY).matrixTransform(view.svg.getScreenCTM().inverse());
  const [across, down] = AXES[view.plane];
  return onSlices(cross).with(across, x).with(down, down === 2 ? -y : y);
}

// Return the position under the pointer in the slice that `view` displays, which lags the crosshair while one loads.
function getDisplayedPosition(view, event) {
  return placeAt(view, event).with(AXES[view.plane][2], view.displayed.depth);
}

function findOutlineIdsAt(view, position) {
  const point = new DOMPoint(...onPage(view, position));
  const isHit = path => path.isPointInFill(point.matrixTransform(path.transform.baseVal.consolidate().matrix.inverse()));
  return [...view.svg.querySelectorAll(".outlines path")].filter(isHit).map(path => path.dataset.id);
}

function highlightOutline(id) {
  selectedOutlineId = id;
  for (const path of document.querySelectorAll(".outlines path")) path.classList.toggle("selected", path.dataset.id === id);
}

function isCrosshairOnScreen() {
  const {x, y} = new DOMPoint(...onPage(pointedAt, cross)).matrixTransform(pointedAt.svg.getScreenCTM());
  const {left, right, top, bottom} = pointedAt.svg.getBoundingClientRect();
  return left <= x && x <= right && top <= y && y <= bottom;
}

// Move the crosshair to a click. On a MIP, it then moves to the depth of the voxel that is displayed there.
function moveCrosshair(view, position) {
  cross = position;
  pendingCrosshair = null;
  draw();
  if (view.isPrior || !view.displayed.halfThickness) return;
  const request = pendingCrosshair = ask(`mip-position?${new URLSearchParams({plane: view.plane, at: position})}`).then(resolved => {
    if (cross === position) cross = resolved;
    draw();
    return resolved;
  });
  request.catch(error => message.textContent = error.message).finally(() => {
    if (pendingCrosshair === request) pendingCrosshair = null;
  });
}

// The nearest place that lies on one of the scan's own slices in each plane.
function onSlices(place) {
  const [low, high] = scan.bounds;
  return place.map((value, axis) => {
    const index = Math.round((Math.min(Math.max(value, low[axis]), high[axis]) - low[axis]) / scan.steps[axis]);
    return low[axis] + index * scan.steps[axis];
  });
}

function draw() {
  views[1].figure.hidden = !(scan.hasPrior && tools.prior.checked);
  if (pointedAt.figure.hidden) [pointedAt, hover] = [views[0], null];
  for (const view of views.filter(view => !view.figure.hidden)) {
    const [x, y] = onPage(view, middle), [crossX, crossY] = onPage(view, cross);
    const [width, height] = AXES[view.plane].map(axis => (scan.bounds[1][axis] - scan.bounds[0][axis]) / zoom);
    view.svg.setAttribute("viewBox", `${x - width / 2} ${y - height / 2} ${width} ${height}`);
    const arms = [[1, 0], [-1, 0], [0, 1], [0, -1]].map(([dx, dy]) => `M${crossX + 12 * dx},${crossY + 12 * dy}l${10 * dx},${10 * dy}`);
    view.svg.querySelector(".cross").setAttribute("d", arms.join(""));
    load(view);
  }
}

function addressOf(view) {
  // The prior is lined up at the cross. For the scan itself, only the depth matters.
  const through = AXES[view.plane][2], at = onSlices(cross).map((value, axis) => view.isPrior || axis === through ? value : 0);
  const window = tools.soft.checked ? "soft" : "lung";
  return `slice?${new URLSearchParams({plane: view.plane, at, window, slab: tools.slab.checked, prior: view.isPrior, version: scan.version})}`;
}

// One request at a time for each view, so that a fast wheel skips slices and never lags.
async function load(view) {
  if (view.isLoading) return;
  view.isLoading = true;
  try {
    while (view.shown !== addressOf(view)) {
      const address = addressOf(view), depth = onSlices(cross)[AXES[view.plane][2]], slice = await ask(address);
      showSlice(view, slice);
      view.displayed = {depth, halfThickness: slice.halfThickness};
      view.shown = view.figure.dataset.shown = address;
    }
  } catch (error) {
    showSlice(view, {picture: "", box: [0, 0, 0, 0], caption: error.message, outlines: []});
    view.shown = view.displayed = null;
  }
  view.isLoading = false;
}

function showSlice(view, {picture, box: [x, y, width, height], caption, outlines}) {
  setAll(view.svg.querySelector("image"), {href: picture, x, y, width, height});
  view.figure.querySelector("figcaption").textContent = (view.isPrior ? "Prior: " : "") + caption;
  view.svg.querySelector(".outlines").replaceChildren(...outlines.map(({id, path, transform, isRejected}) =>
    setAll(document.createElementNS(view.svg.namespaceURI, "path"), {"data-id": id, d: path, transform, class: isRejected ? "rejected" : ""})));
  highlightOutline(selectedOutlineId);
}

function setAll(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

async function ask(address, options) {
  const answer = await fetch(address, options).catch(() => {
    throw new Error("The server does not answer. Start 'nodule-cad review' again, and open its new link.");
  });
  if (answer.ok) return answer.json();
  const isExplained = answer.headers.get("Content-Type").startsWith("text/plain");
  throw new Error(isExplained ? await answer.text() : `That failed (${answer.status}). See the server's window, and open its link again.`);
}

function goTo(place) {
  cross = place;
  hover = pendingCrosshair = null;
  middle = zoom > 1 ? place : scan.bounds[0].map((low, axis) => (low + scan.bounds[1][axis]) / 2);
  draw();
}

function zoomBy(factor) {
  zoom = Math.min(Math.max(zoom * factor, 1), 16);
  goTo(cross);
}

function scroll(view, slices) {
  const through = AXES[view.plane][2], direction = through === 2 ? -1 : 1;
  cross = cross.with(through, onSlices(cross.with(through, cross[through] + direction * slices * scan.steps[through]))[through]);
  pendingCrosshair = null;
  draw();
}

for (const view of views) {
  let grabbed, hasMoved;
  view.svg.addEventListener("wheel", event => {
    event.preventDefault();
    if (!scan || !event.deltaY) return;
    if (event.ctrlKey) zoomBy(event.deltaY < 0 ? 1.2 : 1 / 1.2);
    else scroll(view, Math.sign(event.deltaY));
    [pointedAt, hover] = [view, {view, event}];
  }, {passive: false});
  view.svg.addEventListener("pointerdown", event => {
    if (!scan || event.button) return;
    [grabbed, hasMoved, pointedAt] = [event, false, view];
    view.svg.setPointerCapture(event.pointerId);
  });
  view.svg.addEventListener("pointermove", event => {
    [pointedAt, hover] = [view, {view, event}];
    if (!grabbed || !(hasMoved ||= Math.hypot(event.x - grabbed.x, event.y - grabbed.y) > 4)) return;
    const [from, to] = [placeAt(view, grabbed), placeAt(view, event)];
    middle = middle.map((value, axis) => value + from[axis] - to[axis]);
    grabbed = event;
    draw();
  });
  view.svg.addEventListener("pointerup", event => {
    if (grabbed && !hasMoved && view.displayed) {
      const position = getDisplayedPosition(view, event);
      moveCrosshair(view, position);
      hover = null;
      view.svg.dispatchEvent(new CustomEvent("imageclick", {bubbles: true, detail: {view, position, shiftKey: event.shiftKey}}));
    }
    grabbed = null;
  });
  view.svg.addEventListener("pointerleave", () => hover = null);
}
document.querySelector("#tools").addEventListener("change", () => scan && draw());
