// A filter for each column that varies: boxes for a few values, and a range for many.
// A filter has a `column`, `active()`, `passes(row)` and `clear()`.

const MOST_BOXES = 8;
/** A typed bound is widened by this share, so that a value equal to it passes despite rounding. */
const TYPED_TOLERANCE = 1e-7;

/** With no box ticked, every value passes. */
function boxFilter(column, options, changed) {
  const wanted = new Set();
  const boxes = options.map(([value, ...label]) => {
    const box = make("input", { type: "checkbox" });
    box.onchange = () => {
      wanted[box.checked ? "add" : "delete"](value);
      changed();
    };
    return make("label", {}, box, ...label);
  });
  return {
    column,
    controls: boxes,
    active: () => wanted.size > 0,
    passes: (row) => wanted.has(column.values[row]),
    clear: () => wanted.clear(),
  };
}

function rangeFilter(column, changed) {
  const values = column.distinct;
  const last = values.length - 1;
  const open = [-Infinity, Infinity];
  const bounds = [...open];
  const typed = (value) => figureOf(column, value).replaceAll(",", "");
  const ends = ["least", "most"].map((word, end) => {
    const ariaLabel = `${word} ${titleOf(column)}`;
    const placeholder = typed(values[end * last]);
    const field = make("input", { type: "number", step: "any", placeholder, ariaLabel });
    // The slider moves over the column's values in order, so it suits any spread of them.
    const stops = Math.min(last, 100);
    const slider = make("input", { type: "range", max: stops, ariaLabel });
    slider.defaultValue = end * stops;
    slider.oninput = () => {
      const value = values[Math.round((slider.valueAsNumber * last) / stops)];
      const atEnd = slider.valueAsNumber === end * stops;
      bounds[end] = atEnd ? open[end] : value;
      field.value = atEnd ? "" : typed(value);
      slider.ariaValueText = quantityOf(column, value);
      // The thumb that moved last stays on top, so that it can always be moved back.
      ends.forEach((other) => (other.slider.style.zIndex = Number(other.slider === slider)));
      changed();
    };
    field.oninput = () => {
      const value = field.valueAsNumber * column.scale;
      const slack = (end ? 1 : -1) * Math.abs(value) * TYPED_TOLERANCE;
      bounds[end] = Number.isNaN(value) ? open[end] : value + slack;
      const place = values.findLastIndex((each) => each <= bounds[end]);
      slider.value = (Math.max(place, 0) * stops) / last;
      changed();
    };
    return { field, slider };
  });
  return {
    column,
    controls: [
      make("div", { className: "ends" }, ...ends.map((end) => end.field)),
      make("div", { className: "track" }, ...ends.map((end) => end.slider)),
    ],
    active: () => bounds.some(Number.isFinite),
    onlyCaps: () => !Number.isFinite(bounds[0]),
    passes(row) {
      const value = column.values[row];
      return value !== null && bounds[0] <= value && value <= bounds[1];
    },
    clear: () => bounds.splice(0, 2, ...open),
  };
}

function filterFor(column, changed) {
  const few = column.role === "axis" && column.distinct.length <= MOST_BOXES;
  if (column.numeric && !few) return rangeFilter(column, changed);
  const mark = (value) => (column.role === "bottleneck" ? [swatch(value)] : []);
  const option = (value) => [value, ...mark(value), figureOf(column, value)];
  return boxFilter(column, Array.from(column.distinct, option), changed);
}

function fitFilter(changed) {
  const box = make("input", { type: "checkbox", id: "show-unfit", defaultChecked: true });
  box.onchange = changed;
  return {
    column: unfit,
    controls: [make("label", {}, box, "Show infeasible ones")],
    active: () => !box.checked,
    passes: (row) => !unfit.values[row],
    clear() {},
  };
}

/** Fill the form. The function that it returns gives the filters that are in use. */
function buildFilters(changed) {
  const form = byId("filters");
  const filters = [];
  function add(filter, ...legend) {
    filter.box = make("fieldset", { name: filter.column.name }, ...legend, ...filter.controls);
    filters.push(filter);
    form.append(filter.box);
  }
  if (unfit.values.some(Boolean)) add(fitFilter(changed));
  const groups = { Choices: "axis", "Bound by": "bottleneck", Figures: "metric" };
  for (const [heading, role] of Object.entries(groups)) {
    const columns = withRole(role).filter(varies);
    if (columns.length) form.append(make("h3", {}, heading));
    for (const column of columns) add(filterFor(column, changed), make("legend", {}, titleOf(column)));
  }
  form.onsubmit = (event) => event.preventDefault();
  form.onreset = () => {
    filters.forEach((filter) => filter.clear());
    changed();
  };
  return () => filters.filter((filter) => filter.box.classList.toggle("active", filter.active()));
}
