// Draws each `.chart` from the figures in its `data-figures`. plotly.js is fetched only by a page that has one.
"use strict";

const PLOTLY_URL = document.currentScript.dataset.plotly;
const ROOT = document.currentScript.dataset.root;
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const column = (rows, key) => rows.map((row) => row[key]);

// plotly reads some HTML in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const label = (text) => plain(text).replace(/(.{44,}?) /g, "$1\n").replaceAll("\n", "<br>");

function line(name, points, hue, style = {}) {
  const [x, y] = [column(points, 0), column(points, 1)];
  return { name, x, y, mode: "lines", line: { color: colour(hue), width: 2, ...style }, hoverinfo: "skip" };
}

function dots(name, rows, [x, y], hover, hue, style = {}) {
  return {
    name,
    x: column(rows, x),
    y: column(rows, y),
    text: column(rows, "text").map(label),
    customdata: column(rows, "href"),
    mode: "markers",
    cliponaxis: false,
    marker: { color: colour(hue), size: 6, opacity: 0.5, ...style },
    hovertemplate: `${hover}<br>%{text}<extra></extra>`,
  };
}

// A log axis whose ticks are listed, since plotly's own minor labels are bare digits.
function logAxis(title, values, inView = values) {
  const [whole, shown] = [values, inView].map((some) => Math.max(...some) / Math.min(...some));
  if (whole < 4) return { title: { text: title } };
  if (shown < 2.5) return { title: { text: title }, type: "log", tickformat: ",~r" };
  const steps = shown > 300 ? [1] : shown > 12 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const tickvals = Array.from({ length: 16 }, (_, i) => steps.map((step) => step * 10 ** (i - 6))).flat();
  return { title: { text: title }, type: "log", tickvals, tickformat: ",~r" };
}

const CHARTS = {
  saved({ lines, span }) {
    const most = Math.max(...Object.values(lines).flat().map(([, seconds]) => Math.abs(seconds)));
    const [scale, unit] = most >= 7200 ? [3600, "h"] : most >= 600 ? [60, "min"] : [1, "s"];
    const traces = ["measured", "estimated", "reused"].filter((kind) => lines[kind]).map((kind) => {
      const held = [...lines[kind], [span[1], lines[kind].at(-1)[1]]];
      const points = held.map(([at, seconds]) => [new Date(1000 * at).toISOString(), seconds / scale]);
      const style = { shape: "hv", dash: kind === "estimated" ? "5px,3px" : "solid" };
      return { ...line(kind, points, kind, style), hovertemplate: `%{y:,.3~r} ${unit} ${kind}<br>%{x}<extra></extra>`, hoverinfo: "all" };
    });
    const xaxis = { type: "date", hoverformat: "%Y-%m-%d %H:%M:%S" };
    return [traces, xaxis, { ticksuffix: ` ${unit}`, rangemode: "tozero" }];
  },

  learning({ seeded, cold }) {
    const series = (name, { points, trend }, hue) => [
      { ...dots(name, points, ["nth", "seconds"], "%{y:,.3~r} s, search %{x:,}", hue), legendgroup: name },
      { ...line(name, trend, hue), legendgroup: name, showlegend: false },
    ];
    const nths = column([...seeded.points, ...cold.points], "nth");
    const [title, most] = ["searches in its device's history", Math.max(...nths)];
    const xaxis = most > 300 ? logAxis(title, nths) : { title: { text: title }, dtick: most < 10 ? 1 : undefined };
    const traces = [...series("seeded", seeded, "accent"), ...series("cold or control", cold, "control")];
    return [traces, xaxis, { ticksuffix: " s", rangemode: "tozero" }];
  },

  progress({ job, twin, trials, target_us }) {
    const best = ({ curve, seconds, control }) => {
      const [at, latency] = curve.at(-1);
      const points = [...curve, [Math.max(at, seconds), latency]];
      const [name, hue] = control ? ["control", "control"] : ["with history", "accent"];
      return line(name, points, hue, { shape: "hv" });
    };
    const measured = (name, rows, hue, style) =>
      dots(name, rows, ["elapsed_s", "latency_us"], "%{y:,.4~r} µs at %{x:,.2f} s", hue, style);
    const lines = [job, twin].filter((one) => one?.curve.length).map(best);
    const end = Math.max(...lines.map(({ x }) => x.at(-1)));
    const target = target_us ? [[0, target_us], [end, target_us]] : [];
    // A few very slow candidates would flatten the curves, so they are hidden until their legend entry is clicked.
    const reach = Math.max(5 * job.curve.at(-1)[1], ...lines.flatMap(({ y }) => y));
    const isFar = (trial) => trial.latency_us > reach && (trial.disturbed || !trial.seed);
    const near = trials.filter((trial) => !isFar(trial));
    const counted = near.filter((trial) => !trial.disturbed);
    const others = (name, rows) => measured(name, rows, job.control ? "control" : "accent", { size: 5, opacity: 0.7 });
    const traces = [
      { ...others("far slower", trials.filter(isFar)), visible: "legendonly" },
      measured("device busy", near.filter((trial) => trial.disturbed), "muted", { symbol: "x", size: 6, opacity: 0.6 }),
      others("trial", counted.filter((trial) => !trial.seed)),
      line("within 5%", target, "muted", { width: 1, dash: "2px,3px" }),
      ...lines.reverse(),
      measured("seed", counted.filter((trial) => trial.seed), "measured", { symbol: "diamond", size: 8, opacity: 0.9 }),
    ];
    const xaxis = { title: { text: "since the search started" }, ticksuffix: " s", rangemode: "tozero" };
    const listed = traces.map((trace, i) => ({ ...trace, legendrank: traces.length - i, uid: trace.name.replace(/\W/g, "") }));
    const yaxis = logAxis("µs", ...[traces, traces.slice(1)].map((some) => some.flatMap(({ y }) => y)));
    return [listed.filter(({ y }) => y.length), xaxis, yaxis];
  },

  sizes({ names, timings, winners }) {
    const timed = (name, rows, hue, style) => dots(name, rows, ["size", "latency_us"], "%{y:,.4~r} µs", hue, style);
    const along = (key) => (names.length > 1 ? [] : timings.filter((row) => row[key]).map((row) => [row.size, row[key]]));
    const traces = [
      line("nominal floor", along("floor_us"), "muted", { width: 1, dash: "2px,3px" }),
      { ...line("this range", along("latency_us"), "accent"), legendgroup: "range", showlegend: false },
      { ...timed("this range", timings, "accent", { opacity: 0.9 }), legendgroup: "range" },
      timed("a point's own winner", winners, "measured", { symbol: "diamond-open", size: 11, opacity: 1 }),
    ].filter(({ y }) => y.length);
    const xaxis = logAxis(names.join(" × "), column(timings, "size"));
    return [traces, { ...xaxis, tickvals: xaxis.tickvals?.filter(Number.isInteger) }, logAxis("µs", traces.flatMap(({ y }) => y))];
  },

  roofline({ own, peers, peak_tflops, peak_gbps }) {
    const ridge = peak_gbps && peak_tflops ? [(1000 * peak_tflops) / peak_gbps] : [];
    const reach = [...column([own, ...peers], "intensity"), ...ridge];
    const across = [Math.min(...reach) / 3, ...ridge, Math.max(...reach) * 3];
    const ceiling = (x) => Math.min(peak_tflops, peak_gbps ? (x * peak_gbps) / 1000 : Infinity);
    const kernels = (name, rows, hue, style) => dots(name, rows, ["intensity", "tflops"], "%{x:,.3~r} FLOP/byte", hue, style);
    const traces = [
      line("nominal ceiling", peak_tflops ? across.map((x) => [x, ceiling(x)]) : [], "text", { width: 1.5 }),
      kernels("other schedules", peers, "control"),
      kernels("this schedule", [own], "accent", { size: 12, opacity: 1 }),
    ];
    return [traces, logAxis("FLOP per byte", across), logAxis("TFLOP/s", traces.flatMap(({ y }) => y))];
  },
};

function layout(xaxis, yaxis) {
  const axis = (own) => ({
    gridcolor: colour("grid"),
    zerolinecolor: colour("line"),
    automargin: true,
    nticks: 7,
    ticklabelstandoff: 4,
    ...own,
    title: { ...own.title, standoff: 8, font: { size: 12 } },
  });
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12 };
  return {
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    font: { ...font, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { t: 8, r: 12, b: 8, l: 8 },
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1.02, yanchor: "bottom", font: { color: colour("text") } },
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), align: "left", font: { ...font, color: colour("text") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    uirevision: `${xaxis.type} ${yaxis.type}`, // a zoom is kept for as long as it means the same
  };
}

const drawn = new Map();
const resizing = new ResizeObserver(() => drawCharts());
let plotly;

function loadPlotly() {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src: PLOTLY_URL, onload, onerror }));
  });
}

async function drawCharts() {
  for (const gone of [...drawn.keys()].filter((chart) => !chart.isConnected)) {
    resizing.unobserve(gone);
    drawn.delete(gone);
    Plotly.purge(gone);
  }
  for (const chart of document.querySelectorAll(".chart")) {
    if (!PLOTLY_URL) {
      chart.classList.add("empty");
      chart.textContent = "Charts need the plotly package, which is not installed.";
      continue;
    }
    await (plotly ??= loadPlotly());
    const [first, state] = [!drawn.has(chart), [chart.dataset.figures, chart.clientWidth, colour("text")].join()];
    if (drawn.get(chart) === state) continue;
    drawn.set(chart, state);
    const [traces, xaxis, yaxis] = CHARTS[chart.dataset.chart](JSON.parse(chart.dataset.figures));
    const size = { width: chart.clientWidth, height: chart.clientHeight };
    await Plotly.react(chart, traces, { ...layout(xaxis, yaxis), ...size }, { displayModeBar: false, showTips: false });
    if (!first) continue;
    resizing.observe(chart);
    chart.on("plotly_click", ({ points: [point] }) => point.customdata && location.assign(ROOT + point.customdata));
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
