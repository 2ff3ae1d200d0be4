// A loop's iterations, or its steps, as the chart and the table both take them.

import * as words from "./words.js";

/** The first is what the loop is counted in. A loop that has both iterations and steps has a second. */
export function seriesOf(loop, marked, text) {
  const series = (unit, points, numberKey) => {
    const runs = marked?.explanation[`${unit}s`] ?? [];
    return {
      unit,
      text,
      measure: words.measureOf(loop),
      total: unit === "step" ? loop.totalSteps : loop.totalIterations,
      points: points.map((point) => ({ ...point, number: point[numberKey] })),
      lastEvidence: runs.at(-1)?.[1],
      isEvidence: ({ number }) => runs.some(([first, last]) => first <= number && number <= last),
      verdicts: loop.verdicts
        .filter(({ decision }) => decision === "warn" || decision === "stop")
        .map((verdict) => ({ ...verdict, number: verdict[numberKey] })),
    };
  };
  const best = loop.bestValue == null ? null : { number: loop.bestIteration, value: loop.bestValue };
  return [
    { ...series(words.unitOf(loop), loop.trajectory, "iterationNum"), target: loop.target, best },
    series("step", loop.steps, "stepNum"),
  ];
}

export const hasEvidence = (series) => series.points.some(series.isEvidence);

export function cutNote({ points, total }) {
  if (points.length >= total || !points.length) return false;
  const [first, last] = [points[0].number, points.at(-1).number];
  const shown = last < total ? `${words.whole(first)} to ${words.whole(last)}` : `The latest ${points.length}`;
  return `${shown} of ${words.whole(total)}`;
}
