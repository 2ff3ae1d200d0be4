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

export const cutNote = ({ points, total }) =>
  points.length < total && `The latest ${points.length} of ${words.whole(total)}`;
