// Replaces an element's children without disturbing whoever is using them.

const SCROLLERS = ".wide, pre";
const present = (value) => value !== null && value !== undefined && value !== false;

/** Children as one list, without those that are null or false. */
export const flatten = (children) => children.flat(Infinity).filter(present);

// A click is lost if its element is replaced between the press and the release.
let pressed = null;
const postponed = new Map();

function release() {
  const was = pressed;
  // The click comes after the release, and may take until the next task.
  setTimeout(() => {
    if (pressed !== was) return;
    pressed = null;
    for (const [parent, children] of postponed) fill(parent, children);
  });
}

const press = ({ target }) => (pressed = { target });
addEventListener("pointerdown", press, true);
addEventListener(
  "keydown",
  (event) => event.key === " " && event.target.matches("button") && press(event),
  true,
);
for (const end of ["pointerup", "pointercancel", "keyup", "contextmenu", "dragend"]) {
  addEventListener(end, release, true);
}
addEventListener("blur", release);

/**
 * Children that are there already stay untouched. For the others, the focus, what was being typed
 * and sideways scrolling pass to their successors, and a click that has begun ends first.
 */
export function fill(parent, ...children) {
  const wanted = flatten(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  const staying = new Set(wanted);
  const leaving = [...parent.childNodes].filter((child) => !staying.has(child));
  const holds = (element) => leaving.some((child) => child.contains(element));
  postponed.delete(parent);
  if (pressed && holds(pressed.target)) return void postponed.set(parent, wanted);

  const restoreFocus = holds(document.activeElement) && rememberFocus(parent);
  const offsets = [...parent.querySelectorAll(SCROLLERS)].map((element) => element.scrollLeft);
  for (const child of leaving) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  parent.querySelectorAll(SCROLLERS).forEach((element, i) => {
    if (offsets[i]) element.scrollLeft = offsets[i];
  });
  if (restoreFocus) restoreFocus();
}

/** What makes an element the same one to its user. A link whose target moves has a `data-key`. */
const identity = (element) =>
  element.dataset.key ??
  element.getAttribute("href") ??
  element.getAttribute("aria-label") ??
  element.textContent;

function rememberFocus(parent) {
  const focused = document.activeElement;
  const { value, defaultValue, selectionStart, selectionEnd } = focused;
  const focusVisible = focused.matches(":focus-visible");
  return () => {
    const alike = [...parent.querySelectorAll(focused.localName)];
    const successor = alike.find((element) => identity(element) === identity(focused));
    successor?.focus({ preventScroll: true, focusVisible });
    if (successor?.localName !== "input") return;
    if (value !== defaultValue) successor.value = value;
    successor.setSelectionRange(selectionStart, selectionEnd);
  };
}
