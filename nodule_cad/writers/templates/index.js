
// Filters and orders the patients. Only a page of them is laid out at a time.
const table = document.querySelector("#scans"), form = document.querySelector("#filter"), more = document.querySelector("#more");
const groups = [...table.tBodies].map((body, rank) => ({body, rank, ...body.dataset, states: body.dataset.states.split(",")}));
const byText = new Intl.Collator("en", {numeric: true}).compare;
const orders = {
  rank: (a, b) => a.rank - b.rank,
  size: (a, b) => b.size - a.size,
  date: (a, b) => byText(b.date, a.date),
  patient: (a, b) => byText(a.patient, b.patient),
};
const isSuspicious = group => group.states.some(name => name.startsWith("4"));
let limit = PAGE, shown = groups.slice(0, PAGE);

function wordsOf(group) {
  const links = () => [...group.body.querySelectorAll("a")].map(link => `${link.getAttribute("href")} ${link.title}`);
  return group.words ??= `${group.body.textContent} ${links()}`.toLowerCase();
}

function show() {
  const {words, state, order, changed, open} = form.elements, typed = words.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = groups.filter(group =>
    (!state.value || group.states.includes(state.value))
    && (!changed.checked || "changed" in group)
    && (!open.checked || "open" in group)
    && typed.every(word => wordsOf(group).includes(word)));
  for (const group of shown) group.body.hidden = true;
  // Category 4 has a page limit of its own, so that other patients never displace it.
  let suspiciousCount = 0;
  shown = matching.sort(orders[order.value]).filter((group, index) => (isSuspicious(group) && suspiciousCount++ < limit) || index < limit);
  for (const group of shown) group.body.hidden = false;
  table.tHead.after(...shown.map(group => group.body));
  document.querySelector("#shown").textContent = shown.length < groups.length ? `${shown.length} of ${matching.length} shown.` : "";
  more.hidden = shown.length === matching.length;
}

form.addEventListener("input", () => { limit = PAGE; show(); });
form.addEventListener("submit", event => event.preventDefault());
more.addEventListener("click", () => { limit += PAGE; show(); });
addEventListener("beforeprint", () => { limit = Infinity; show(); });
show();
