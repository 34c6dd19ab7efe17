// A tensor's values as text. No digit is ever rounded, and "…" stands for those left out.

import { visible } from "./format.js";

const FEWEST_DIGITS = 5;
const MOST_DIGITS = 17;
const LONGEST_TEXT = 32;

/** The shortest text that means this value in its dtype, with whole numbers in full. */
export function exact(value, dtype) {
  if (value === null) return "–";
  if (Object.is(value, -0)) return "-0";
  if (typeof value !== "number") return String(value); // A BigInt, a boolean, "NaN" and the like.
  if (isSingle(dtype)) value = asSingle(value);
  if (Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  return size >= 1e-4 && size < 2 ** 53 ? String(value) : value.toExponential();
}

/** Whether the server writes this dtype's numbers as float32. */
const isSingle = (dtype) => dtype === "complex64" || /float(?!64)/.test(dtype);

// The shortest decimal of the float32 123456792 is 1.2345679e8, which reads as another integer.
function asSingle(value) {
  const single = Math.fround(value);
  if (Number.isSafeInteger(single)) return single;
  for (let digits = 1; digits <= 9; digits++) {
    const short = Number(single.toPrecision(digits));
    if (Math.fround(short) === single) return short;
  }
  return single;
}

/** Up to `spare` digits more are kept, if they are the last. */
function cut(text, digits, spare = 0) {
  const [, whole, fraction, exponent] = /^(-?\d+)\.(\d+)(e.*)?$/.exec(text) ?? [];
  if (!fraction) return text;
  const wholeDigits = whole.replace(/^-?0?/, "").length;
  const kept = wholeDigits ? Math.max(digits - wholeDigits, 1) : fraction.search(/[^0]/) + digits;
  if (fraction.length <= kept + spare) return text;
  return `${whole}.${fraction.slice(0, kept)}…${exponent ?? ""}`;
}

/** A function that shortens exact texts, but keeps those among `texts` that differ apart. */
export function shortener(texts) {
  const distinct = [...new Set(texts)];
  const apart = (digits) => new Set(distinct.map((text) => cut(text, digits))).size;
  let digits = FEWEST_DIGITS;
  while (digits < MOST_DIGITS && apart(digits) < distinct.length) digits++;
  return (text) => cut(text, digits, 1); // The mark takes a digit's place.
}

/**
 * Figures that were computed from a variable and stand side by side, such as its least and mean.
 * They come as doubles, so one is written in the variable's dtype only if that holds it.
 */
export function figuresText(values, dtype) {
  const holds = (value) => typeof value === "number" && Math.fround(value) === value;
  const texts = values.map((value) => exact(value, holds(value) ? dtype : null));
  return texts.map(shortener(texts));
}

/** A function that writes any of `items`, which are elements as the server sends them. */
export function speller(items, dtype, inFull = false) {
  if (dtype === "string") return (item) => stringText(item, inFull);
  const parts = (item) => [item].flat().map((part) => exact(part, dtype)); // Complex is a pair.
  const shorten = inFull ? String : shortener(items.flatMap(parts));
  return (item) =>
    parts(item).map(shorten).join("+").replace("+-", "-") + (Array.isArray(item) ? "j" : "");
}

function stringText(item, inFull) {
  const text = typeof item === "string" ? `"${item}"` : `base64 ${item.b64}`;
  if (inFull || text.length <= LONGEST_TEXT + 16) return visible(text);
  return visible(`${text.slice(0, LONGEST_TEXT)}…${text.slice(-12)}`.toWellFormed());
}

/** The server writes NaN and the infinities as strings. */
export const isNonFinite = (item, dtype) =>
  dtype !== "string" && [item].flat().some((part) => typeof part === "string");

/** The elements of a tensor in row-major order. */
export const elements = ({ value, shape }) => [value].flat(shape.length);
