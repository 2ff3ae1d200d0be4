// A loop's curve above its tokens, with the target, the best iteration and each verdict marked.

import { svg } from "./dom.js";
import * as words from "./words.js";

const [RIGHT, TOP, BOTTOM] = [10, 26, 212];
const [NARROWEST, LEAST_LEFT, LETTER_WIDTH] = [220, 46, 6.8];
const TOKEN_BAND = 34;
const LOGARITHMIC_FROM = 200;

/** `series` is from series.js. */
export function chart(series, fullWidth) {
  const { points } = series;
  const width = Math.max(fullWidth, NARROWEST);
  const hasCurve = valuesOf(series).length > 0;
  const hasTokens = points.some((point) => point.tokensUsed);
  const axis = hasCurve ? curveAxis(series, BOTTOM - (hasTokens ? TOKEN_BAND + 18 : 8)) : barAxis(points);
  const frame = frameOf(points, axis, width);
  const every = Math.ceil(44 / frame.slot);
  const column = (point, attributes) =>
    svg("rect", { ...attributes, x: frame.x(point.number - 0.5), width: frame.slot });
  return svg(
    "svg",
    { class: "chart", height: BOTTOM + 20, role: "img", "aria-label": chartTitle(series) },
    points
      .filter(series.isEvidence)
      .map((point) => column(point, { class: "is-evidence", y: TOP, height: BOTTOM - TOP })),
    grid(axis, frame),
    hasCurve
      ? [curve(series, frame, axis), hasTokens && tokenBand(points, frame)]
      : points.map((point) => bar(point, frame, axis.y(axis.of(point)), "accent")),
    verdictMarks(series, frame),
    points
      .filter(({ number }) => (number - frame.first) % every === 0)
      .map(({ number }) => label(frame.x(number), BOTTOM + 16, number, "middle")),
    points.map((point) =>
      column(point, { class: "column", "data-point": `${series.unit} ${point.number}`, height: BOTTOM }),
    ),
  );
}

/** For each period, the stops that were only observed stand on those that were made. */
export function stopsChart(periods, fullWidth) {
  const points = periods.map((period, number) => ({ ...period, number }));
  const totals = points.map(({ made, observed }) => made + observed);
  const axis = { ...scale([0, ...totals], BOTTOM, { leastStep: 1 }), text: words.compact };
  const frame = frameOf(points, axis, Math.max(fullWidth, NARROWEST));
  const every = Math.ceil(96 / frame.slot);
  const stack = (point) =>
    svg(
      "g",
      { class: "stack" },
      svg("title", {}, `${point.label}: ${point.made} stopped, ${point.observed} would stop`),
      point.observed > 0 && bar(point, frame, axis.y(totals[point.number]), "observed"),
      point.made > 0 && bar(point, frame, axis.y(point.made), "bad"),
    );
  return svg(
    "svg",
    { class: "chart", height: BOTTOM + 20, role: "img", "aria-label": "Stops over time" },
    grid(axis, frame),
    points.filter(({ number }) => totals[number]).map(stack),
    points
      .filter(({ number }) => number % every === 0 && frame.x(number) < frame.right - 24)
      .map((point) => label(frame.x(point.number), BOTTOM + 16, point.label, "middle")),
  );
}

export function chartTitle(series) {
  const values = valuesOf(series);
  const measure = values.length ? series.measure : barMeasure(series.points).name;
  return `${words.capital(measure)} by ${series.unit}${isLogarithmic(values) ? ", log scale" : ""}`;
}

function frameOf(points, axis, width) {
  const longest = Math.max(...axis.ticks.map((tick) => axis.text(tick).length));
  const left = Math.min(Math.max(LEAST_LEFT, 10 + LETTER_WIDTH * longest), width / 2);
  const first = points[0].number;
  const slot = (width - left - RIGHT) / Math.max(points.at(-1).number - first + 1, 5);
  return { left, right: width - RIGHT, first, slot, x: (number) => left + (number - first + 0.5) * slot };
}

const label = (x, y, text, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
const valuesOf = (series) => series.points.map((point) => point.value).filter((value) => value != null);
const isLogarithmic = (values) =>
  Math.min(...values) > 0 && Math.max(...values) / Math.min(...values) > LOGARITHMIC_FROM;

function barMeasure(points) {
  if (points.some((point) => point.tokensUsed))
    return { name: "tokens", of: (point) => point.tokensUsed, text: words.compact };
  return { name: "time", of: (point) => point.durationMs ?? 0, text: words.duration };
}

/** Round ticks that cover the values, and the function from a value to its height. */
function scale(values, bottom, { logarithmic = false, leastStep = 1e-300 } = {}) {
  const flat = logarithmic ? Math.log10 : (value) => Math.max(-1e300, Math.min(1e300, value));
  let [low, high] = [flat(Math.min(...values)), flat(Math.max(...values))];
  if (!logarithmic && low > 0 && (low < high / 2 || low === high)) low = 0;
  if (high - low <= Math.abs(high) * 1e-12) high = low + Math.max(1, Math.abs(low));
  const rough = Math.max((high - low) / 4, logarithmic ? 1 : leastStep);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = decade * [1, 2, 5, 10].find((each) => each * decade >= rough * 0.8);
  const [from, to] = [Math.floor(low / step), Math.ceil(high / step)];
  const ticks = Array.from({ length: to - from + 1 }, (_, index) => (from + index) * step);
  return {
    ticks: logarithmic ? ticks.map((tick) => 10 ** tick).filter((tick) => tick > 0 && tick < Infinity) : ticks,
    y: (value) => bottom - ((flat(value) / step - from) / (to - from)) * (bottom - TOP),
  };
}

function barAxis(points) {
  const measure = barMeasure(points);
  return { ...measure, ...scale([0, ...points.map(measure.of)], BOTTOM, { leastStep: 1 }) };
}

function curveAxis(series, bottom) {
  const values = [...valuesOf(series), series.best?.value].filter((value) => value != null);
  const logarithmic = isLogarithmic(valuesOf(series));
  const fits = (value) => value != null && (!logarithmic || value > 0);
  const { ticks, y } = scale([...values, series.target].filter(fits), bottom, { logarithmic });
  return { ticks, y: (value) => (fits(value) ? y(value) : bottom), bottom, fits, text: words.numberFormat(...ticks) };
}

const grid = ({ ticks, y, text }, frame) =>
  ticks.map((tick) => [
    svg("line", { class: "grid", x1: frame.left, x2: frame.right, y1: y(tick), y2: y(tick) }),
    label(frame.left - 8, y(tick) + 4, text(tick), "end"),
  ]);

function curve(series, frame, axis) {
  const scored = series.points.filter((point) => point.value != null);
  const spots = scored.map((point) => [frame.x(point.number), axis.y(point.value)]);
  const area = [[spots[0][0], axis.bottom], ...spots, [spots.at(-1)[0], axis.bottom]];
  return [
    svg("polygon", { class: "area", points: area.join(" ") }),
    axis.fits(series.target) && level("target", `target ${series.text(series.target)}`, axis.y(series.target), frame),
    svg("polyline", { class: "curve", points: spots.join(" ") }),
    frame.slot >= 9 &&
      spots.map(([cx, cy], index) => {
        const tone = words.stateTone(scored[index].state);
        return svg("circle", { class: `point ${tone === "plain" ? "accent" : tone}`, cx, cy, r: 3.4 });
      }),
    series.best && bestMark(series, frame, axis),
  ];
}

function level(kind, text, y, frame) {
  const [x, anchor] = kind === "target" ? [frame.left + 4, "start"] : [frame.right - 4, "end"];
  const line = svg("line", { x1: frame.left, x2: frame.right, y1: y, y2: y });
  return svg("g", { class: `mark ${kind} good` }, line, label(x, y - 6, text, anchor));
}

/** A best iteration from before those that are drawn is a level. */
function bestMark({ best, text, points }, frame, axis) {
  const [x, y, name] = [frame.x(best.number), axis.y(best.value), `best ${text(best.value)}`];
  if (best.number < frame.first) return level("best", `← ${name} at ${words.place(best.number)}`, y, frame);
  if (best.number > points.at(-1).number) return level("best", `${name} at ${words.place(best.number)} →`, y, frame);
  const halfWidth = (LETTER_WIDTH * name.length) / 2;
  return svg(
    "g",
    { class: "mark best good" },
    svg("circle", { cx: x, cy: y, r: 4.5 }),
    label(Math.min(x, frame.right - halfWidth), y + (y < TOP + 30 ? 24 : -15), name, "middle"),
  );
}

function bar(point, frame, top, tone) {
  const width = Math.max(1, Math.min(frame.slot * 0.62, 34));
  const height = Math.max(BOTTOM - top, 1.5);
  const box = { x: frame.x(point.number) - width / 2, y: BOTTOM - height, width, height };
  return svg("rect", { class: `bar ${words.isUnsuccessful(point) ? "bad" : tone}`, rx: 2, ...box });
}

function tokenBand(points, frame) {
  const most = Math.max(...points.map((point) => point.tokensUsed));
  return [
    label(frame.left - 8, BOTTOM - 2, "tokens", "end"),
    points.map((point) => bar(point, frame, BOTTOM - (TOKEN_BAND * point.tokensUsed) / most, "plain")),
  ];
}

/** Only the latest is labelled: labels of verdicts that follow one another would overlap. */
function verdictMarks(series, frame) {
  const last = series.points.at(-1).number < series.total ? series.points.at(-1).number : Infinity;
  const marked = series.verdicts.filter(({ number }) => frame.first <= number && number <= last);
  return marked.map((verdict) => {
    const x = frame.x(verdict.number);
    const [shift, anchor] = x < frame.right / 2 ? [-8, "start"] : [8, "end"];
    return svg(
      "g",
      { class: `mark is-${verdict.decision} ${words.verdictTone(verdict)}` },
      svg("line", { x1: x, x2: x, y1: TOP - 6, y2: BOTTOM }),
      verdict === marked.at(-1) && label(x + shift, TOP - 11, words.shortened(words.verdictWords(verdict), 40), anchor),
    );
  });
}
