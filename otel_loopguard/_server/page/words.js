// Numbers, times and verdicts as the page shows them. A tone is the name of a colour's class.

import { html } from "./dom.js";

export const UNKNOWN = "–";

// Past the most, digits are the noise of floating point, as in 0.1 + 0.2.
const [FEWEST_DIGITS, MOST_DIGITS] = [4, 14];
const SCIENTIFIC_FROM = 1e9;
const STATE_TONES = new Map([
  ["TARGET_MET", "good"],
  ["FAST_CONVERGE", "accent"],
  ["CONVERGING", "accent"],
  ["STALLING", "warn"],
  ["OSCILLATING", "warn"],
  ["DIVERGING", "bad"],
]);
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const long = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const inDollars = (options) => new Intl.NumberFormat("en", { style: "currency", currency: "USD", ...options });
const [cents, fractionsOfCents] = [
  inDollars({}),
  inDollars({ minimumSignificantDigits: 2, maximumSignificantDigits: 2 }),
];
const timeOfDay = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });
const utcDay = new Intl.DateTimeFormat("en", { month: "short", day: "numeric", timeZone: "UTC" });

export const whole = (count) => long.format(count);
export const compact = (count) => (count < 10_000 ? whole(count) : short.format(count));
export const counted = (count, noun) => `${compact(count)} ${noun}${count === 1 ? "" : "s"}`;
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export function spent({ costUsd, totalTokens, isEstimated }) {
  const amount = dollars(costUsd) ?? (totalTokens && counted(totalTokens, "token"));
  return amount && isEstimated ? `about ${amount}` : amount;
}
export const unitOf = (loop) => (loop.countsSteps ? "step" : "iteration");
export const place = (iteration) => (iteration ? `iteration ${iteration}` : "the start");
export const measureOf = (loop) => (loop.higherIsBetter ? "score" : "error");
export const stateTone = (state) => STATE_TONES.get(state) ?? "plain";
export const isUnsuccessful = (point) => point.status === "failed" || point.status === "timeout";

/** Names often differ only at the end, so a very long one loses its middle. */
export function shortened(name, length = 90) {
  const letters = [...name];
  return letters.length > length ? [...letters.slice(0, length - 31), "…", ...letters.slice(-30)].join("") : name;
}

/** Text in which code stands between backticks. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

export function dollars(cost) {
  if (cost == null) return null;
  if (cost >= 1 || cost === 0) return cents.format(cost);
  return cost >= 0.01 ? `$${cost.toFixed(3)}` : fractionsOfCents.format(cost);
}

/** A function that writes numbers, with enough digits to tell these apart, and none of them from a whole number. */
export function numberFormat(...values) {
  const rounded = (value, digits) => Number(value.toPrecision(digits));
  const exact = [...new Set(values.filter(Number.isFinite).map((value) => rounded(value, MOST_DIGITS)))];
  const fractions = exact.filter((value) => !Number.isInteger(value) && Math.abs(value) < SCIENTIFIC_FROM);
  const misleads = (digits) =>
    new Set(exact.map((value) => rounded(value, digits))).size < exact.length ||
    fractions.some((value) => Number.isInteger(rounded(value, digits)));
  let digits = FEWEST_DIGITS;
  while (digits < MOST_DIGITS && misleads(digits)) digits++;
  const plain = new Intl.NumberFormat("en", { maximumSignificantDigits: digits });
  return (value) => {
    const size = Math.abs(value);
    if (size && (size < 1e-4 || size >= SCIENTIFIC_FROM)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
    return size >= 10 ** digits ? whole(value) : plain.format(value || 0);
  };
}

export function duration(milliseconds) {
  if (milliseconds < 1000) return `${Math.round(milliseconds)} ms`;
  if (milliseconds < 59_950) return `${(milliseconds / 1000).toFixed(1)} s`;
  const seconds = Math.round(milliseconds / 1000);
  const [minutes, hours, days] = [60, 3600, 86_400].map((each) => Math.floor(seconds / each));
  if (days) return `${days} d ${hours % 24} h`;
  return hours ? `${hours} h ${minutes % 60} min` : `${minutes} min ${seconds % 60} s`;
}

export const elapsed = (loop, now) =>
  loop.status === "running" ? Math.max(loop.duration, now - Date.parse(loop.startedAt)) : loop.duration;

export function clock(timestamp) {
  const moment = new Date(timestamp);
  const isToday = moment.toDateString() === new Date().toDateString();
  return `${isToday ? "" : `${day.format(moment)} `}${timeOfDay.format(moment)}`;
}

/** The report's days are those of UTC. */
export function period(start, bucket) {
  const moment = new Date(start);
  return bucket === "hour" ? `${day.format(moment)} ${timeOfDay.format(moment).slice(0, 5)}` : utcDay.format(moment);
}

export const spaced = (code) => code.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const stateWords = (state) => (state === "INIT" ? "Starting" : capital(spaced(state).toLowerCase()));

export function verdictTone({ decision, reason, enforced }) {
  if (reason === "target_met") return "good";
  if (decision === "stop") return enforced === false ? "observed" : "bad";
  return decision === "warn" ? "warn" : "plain";
}

export function verdictWords({ decision, reason, enforced }) {
  if (reason === "target_met") return "Target met";
  if (decision === "stop") return `${enforced ? "Stopped" : "Would stop"}: ${spaced(reason ?? "")}`;
  if (decision === "warn") return `Warning: ${spaced(reason ?? "")}`;
  return decision === "continue" ? "Cleared" : capital(reason ?? "ended");
}

/** The one thing to know about a loop, as words and a tone. */
export function headline(loop) {
  if (loop.pending) return [`${capital(loop.pending)} pending`, "warn"];
  if (loop.cutOffBy) return [`Cut off: ${spaced(loop.cutOffBy)}`, "bad"];
  if (loop.decision === "stop") return [verdictWords(loop), verdictTone(loop)];
  if (loop.status === "completed" && loop.isResumed) return ["Resumed", "accent"];
  if (loop.status === "abandoned") return ["Abandoned", "lost"];
  if (loop.status !== "running") return [capital(loop.status), loop.status === "completed" ? "plain" : "bad"];
  if (loop.decision === "warn") return [verdictWords(loop), "warn"];
  return loop.value != null && loop.state ? [stateWords(loop.state), stateTone(loop.state)] : ["Running", "accent"];
}

export function badge(loop) {
  const [words, tone] = headline(loop);
  return html("span", { class: `badge ${tone}${loop.status === "running" ? " dot pulse" : ""}` }, words);
}
