// What the user has chosen, and drawing the page again when that changes.

const SIDES = ["x", "y"];
/** An axis starts out logarithmic if its greatest value is over this many times its least. */
const LOG_SPAN = 20;
const plottable = withRole("metric", "axis", "follows").filter(
  (column) => varies(column) || data.plotted.includes(column.name),
);
const view = { plotted: data.plotted.map(named), log: [], zoom: [], selected: bestRow() };

function bestRow() {
  const best = named(data.best);
  return frontOf(everyRow, best, best)[0] ?? 0;
}

/** Whether the rows on this page include the front that all rows would give under these filters. */
function frontIsExact(filters) {
  const names = view.plotted.map((column) => column.name);
  const harmless = (filter) =>
    filter.column === unfit || (view.plotted.includes(filter.column) && filter.onlyCaps());
  const holds = ({ metrics, within }) =>
    metrics.every((name) => names.includes(name)) &&
    filters.every((filter) => harmless(filter) || within.includes(filter.column.name));
  return data.fronts.some(holds);
}

function statusOf(filters, undrawn) {
  const { count, total, noun } = data;
  const failing = view.rows.filter((row) => unfit.values[row]).length;
  const parts = [
    `${grouped(view.rows.length)} of ${grouped(count)} ${noun}s pass the filters`,
    failing ? `; ${grouped(failing)} of them are infeasible. ` : ". ",
  ];
  if (!view.hasFront) parts.push("Plot two different figures to see a front. ");
  else if (count === total) parts.push(`The front has ${grouped(view.front.length)}. `);
  else if (frontIsExact(filters)) {
    parts.push(`The front has ${grouped(view.front.length)}, and is exact for all ${grouped(total)}. `);
  } else {
    parts.push(`The front has ${grouped(view.front.length)}, and is only that of this page's sample. `);
  }
  if (undrawn) parts.push(`Not drawn, for a value that has no place on the scale: ${grouped(undrawn)}. `);
  if (view.rows.length > ALL_DRAWN) parts.push("Marks that overlap are drawn once; drag to zoom in.");
  return parts.join("");
}

function select(row) {
  if (row === undefined) return;
  view.selected = row;
  markSelected(view);
  drawListing(view, select, sort);
  drawDetails(view);
}

function sort(column, sign) {
  view.sorted = { column, sign };
  view.order = orderOf(view);
  select(view.order.rows[0]);
}

async function draw() {
  const filters = activeFilters();
  const [x, y] = view.plotted;
  view.rows = everyRow.filter((row) => filters.every((filter) => filter.passes(row)));
  view.hasFront = x !== y && x.role === "metric" && y.role === "metric";
  view.front = view.hasFront ? frontOf(view.rows, x, y) : [];
  view.order = orderOf(view);
  if (!view.rows.includes(view.selected)) view.selected = view.order.rows[0] ?? view.selected;
  byId("only-front").disabled = !view.front.length;
  drawListing(view, select, sort);
  drawDetails(view);
  byId("status").textContent = statusOf(filters, await drawChart(view));
}

/** Draw once for all the changes that come in while the page is busy. */
let pending;
function changed() {
  byId("explorer").ariaBusy = "true";
  pending ??= setTimeout(async () => {
    pending = undefined;
    await draw();
    if (pending === undefined) byId("explorer").ariaBusy = "false";
  });
}

function plot(index, column) {
  const values = column.distinct;
  const box = byId(`${SIDES[index]}-log`);
  box.disabled = !column.numeric || !(values.at(-1) > 0);
  box.checked = !box.disabled && values[0] > 0 && values.at(-1) > LOG_SPAN * values[0];
  [view.plotted[index], view.log[index], view.zoom, view.sorted] = [column, box.checked, [], undefined];
}

/** Let the arrow keys, Home and End move the selection through `rows()`. */
function stepWithKeys(element, rows, steps) {
  element.onkeydown = (event) => {
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (step === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const order = rows();
    select(order[Math.min(Math.max(order.indexOf(view.selected) + step, 0), order.length - 1)]);
  };
}

function zoomed(change) {
  if (!Object.keys(change).some((key) => /^[xy]axis\./.test(key))) return;
  const axes = SIDES.map((side) => chart.layout[`${side}axis`]);
  view.zoom = axes.map((axis) => (axis.autorange ? undefined : [...axis.range]));
  changed();
}

const activeFilters = buildFilters(changed);
SIDES.forEach((side, index) => {
  const options = plottable.map((x) => new Option(titleOf(x), x.name, false, x === view.plotted[index]));
  byId(side).append(...options);
  byId(side).onchange = () => {
    plot(index, plottable[byId(side).selectedIndex]);
    changed();
  };
  byId(`${side}-log`).onchange = (event) => {
    [view.log[index], view.zoom] = [event.target.checked, []];
    changed();
  };
  plot(index, view.plotted[index]);
});
byId("only-front").onchange = changed;
matchMedia("(prefers-color-scheme: dark)").onchange = changed;
const leftToRight = () => (view.plotted[0].moreIsBetter ? view.front.toReversed() : view.front);
stepWithKeys(chart, () => (view.hasFront ? leftToRight() : view.order.rows), { ArrowLeft: -1, ArrowRight: 1 });
stepWithKeys(listing.querySelector("tbody"), () => view.order.rows, { ArrowUp: -1, ArrowDown: 1 });

byId("filtering").open = !matchMedia("(max-width: 720px)").matches;
byId("loading").remove();
byId("explorer").hidden = false;
await draw();
chart.on("plotly_click", (event) => select(event.points[0].customdata));
chart.on("plotly_relayout", zoomed);
byId("explorer").ariaBusy = "false";
