// The chart. It is drawn as SVG, which needs no GPU, so marks that would cover each other are left
// out until the user zooms in.

document.head.append(make("script", { textContent: await unpack("library") }));

const CELL_PIXELS = 7;
const MOST_CELLS_UP = 1e4;
/** Up to this many marks, none is left out. */
const ALL_DRAWN = 1500;
const chart = byId("chart");
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
/** Plotly reads some tags in its labels. */
const literal = (text) => text.replace(/[&<>]/g, (letter) => `&#${letter.charCodeAt(0)};`);

/** Where a column's values lie along one side: `at` in Plotly's data, `along` on the screen. */
function sideOf(column, log, range) {
  const places = column.numeric ? null : new Map(column.distinct.map((name, i) => [name, i]));
  const at = (value) => {
    if (value === null) return NaN;
    return places ? places.get(value) : value / column.scale;
  };
  const along = (row) => (log ? Math.log10(at(column.values[row])) : at(column.values[row]));
  const layout = {
    title: { text: literal(titleOf(column)), standoff: 8 },
    type: log ? "log" : "linear",
    ...(range ? { range: [...range] } : { autorange: true }),
    ...(places && { tickvals: [...places.values()], ticktext: column.distinct.map(literal) }),
    ...(log && { minorloglabels: "complete", nticks: 5 }),
    gridcolor: themed("rule"),
    zeroline: false,
    automargin: true,
  };
  return { column, at, along, range, layout };
}

/** A function that keeps those of some rows that are in view, and one to a cell if they are many. */
function thinner(rows, sides) {
  const cells = [chart.clientWidth, chart.clientHeight].map((pixels) => pixels / CELL_PIXELS);
  const [across, up] = sides.map((side, index) => {
    let [low, high] = side.range ?? [Infinity, -Infinity];
    for (const row of side.range ? [] : rows) {
      const place = side.along(row);
      [low, high] = [Math.min(low, place), Math.max(high, place)];
    }
    return (row) => {
      const share = (side.along(row) - low) / (high - low || 1);
      return share >= 0 && share <= 1 ? Math.floor(share * cells[index]) : NaN;
    };
  });
  return (some) => {
    const inView = some.filter((row) => !Number.isNaN(across(row) + up(row)));
    if (inView.length <= ALL_DRAWN) return inView;
    const taken = new Set();
    return inView.filter((row) => {
      const cell = across(row) * MOST_CELLS_UP + up(row);
      const isFirst = !taken.has(cell);
      taken.add(cell);
      return isFirst;
    });
  };
}

function hoverOf(row, sides) {
  const columns = new Set([...sides.map((side) => side.column), ...withRole("axis").filter(varies)]);
  const lines = [...columns].map((x) => `${x.label}: ${quantityOf(x, x.values[row])}`);
  return [...lines, unfit.values[row]].filter(Boolean).map(literal).join("<br>");
}

function traceOf(name, rows, sides, marker, others) {
  const [x, y] = sides.map((side) => rows.map((row) => side.at(side.column.values[row])));
  return { type: "scatter", mode: "markers", name, x, y, customdata: rows, marker, ...others };
}

function tracesOf(view, sides, drawable) {
  const thin = thinner(drawable, sides);
  const few = drawable.length <= ALL_DRAWN;
  const colourOf = (row) => causes.get(bottleneck?.values[row])?.colour ?? themed("accent");
  const onFront = new Set(view.front);
  const [unfitting, behind] = [true, false].map((wanted) =>
    thin(drawable.filter((row) => Boolean(unfit.values[row]) === wanted && !onFront.has(row))),
  );
  const front = thin(view.front);
  const traces = [];
  const add = (name, rows, marker, others) => {
    const hover = { hoverinfo: "text", hovertext: rows.map((row) => hoverOf(row, sides)) };
    if (rows.length) traces.push(traceOf(name, rows, sides, marker, { ...hover, ...others }));
  };

  const cross = { color: themed("faint"), width: 1.2 };
  add("infeasible", unfitting, { symbol: "x-thin", size: few ? 7 : 4, line: cross });
  const line = { color: themed("ink"), width: 1.3, shape: "hv" };
  if (view.front.length > 1) {
    traces.push(traceOf("front", view.front, sides, {}, { mode: "lines", line, hoverinfo: "skip" }));
  }
  const onTop = [];
  for (const cause of bottleneck ? [...bottleneck.distinct, null] : [null]) {
    const own = (row) => (bottleneck?.values[row] ?? null) === cause;
    const [rest, best] = [behind.filter(own), front.filter(own)];
    const name = cause ? `bound by ${cause}` : `${data.noun}s`;
    const color = colourOf(rest[0] ?? best[0]);
    const ring = { color: themed("ink"), width: 1 };
    add(name, rest, { color, size: few ? 8 : 5, opacity: 0.65 }, { showlegend: !best.length });
    onTop.push([name, best, { color, size: front.length > 60 ? 7 : 11, line: ring }]);
  }
  onTop.forEach((trace) => add(...trace));
  if (sides.every((side) => side.column.baseline !== null)) {
    const [x, y] = sides.map((side) => [side.at(side.column.baseline)]);
    const marker = { symbol: "star", size: 14, color: themed("ink") };
    traces.push({ mode: "markers", name: "starting GPU", x, y, marker, hoverinfo: "name" });
  }
  return traces;
}

const sidesOf = (view) => view.plotted.map((x, index) => sideOf(x, view.log[index], view.zoom[index]));

/** The place of the ring around the selected row, which is the last trace. */
function ringOf(view) {
  const rows = view.rows.includes(view.selected) ? [view.selected] : [];
  const [x, y] = sidesOf(view).map((side) => rows.map((row) => side.at(side.column.values[row])));
  return { x, y };
}

function markSelected(view) {
  const { x, y } = ringOf(view);
  Plotly.restyle(chart, { x: [x], y: [y] }, chart.data.length - 1);
}

/** Draw the rows that pass the filters, and return how many have no place on the chart. */
async function drawChart(view) {
  const sides = sidesOf(view);
  const drawable = view.rows.filter((row) => sides.every((x) => Number.isFinite(x.along(row))));
  const layout = {
    xaxis: sides[0].layout,
    yaxis: sides[1].layout,
    margin: { l: 50, r: 10, t: 30, b: 40 },
    font: { color: themed("ink"), family: "system-ui, sans-serif" },
    paper_bgcolor: themed("paper"),
    plot_bgcolor: themed("paper"),
    hovermode: "closest",
    hoverlabel: { bgcolor: themed("tint"), font: { color: themed("ink") }, align: "left" },
    showlegend: true,
    legend: {
      ...{ orientation: "h", yref: "container", y: 0, yanchor: "bottom" },
      ...{ itemclick: false, itemdoubleclick: false, itemsizing: "constant" },
    },
    modebar: { bgcolor: themed("paper"), color: themed("soft"), activecolor: themed("accent") },
  };
  const marker = { symbol: "circle-open", size: 20, color: themed("ink"), line: { width: 2.5 } };
  const ring = { mode: "markers", marker, hoverinfo: "skip", showlegend: false, ...ringOf(view) };
  await Plotly.react(chart, [...tracesOf(view, sides, drawable), ring], layout, {
    responsive: true,
    displaylogo: false,
    displayModeBar: true,
    showTips: false,
    doubleClick: "autosize",
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d"]],
  });
  return view.rows.length - drawable.length;
}
