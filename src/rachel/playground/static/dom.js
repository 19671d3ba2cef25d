// DOM, number and canvas utilities. Text is always inserted as text, never as markup.
export const $ = (id) => document.getElementById(id);
export const getButton = (command) => document.querySelector(`[data-command=${command}]`);
export const getRadioValue = (name) => document.querySelector(`[name=${name}]:checked`).value;
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export const COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
export const TEXT_COLOR = "#1c2430";
export const MUTED_COLOR = "#566170";
export const FONT_FAMILY = "Inter, system-ui, sans-serif";
// [column, row] offsets, in the order of the grid world's actions.
export const ARROW_KEYS = { ArrowUp: [0, -1], ArrowRight: [1, 0], ArrowDown: [0, 1], ArrowLeft: [-1, 0] };

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Unchanged text is left alone, because Safari drops a click on a text node that is replaced during it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function formatNumber(value, digits = 4) {
  const magnitude = Math.abs(value);
  const precision = magnitude >= 10 ** (digits - 1) ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits };
  const text = magnitude && (magnitude < 1e-4 || magnitude >= 1e12) ? value.toExponential(1) : (value + 0).toLocaleString("en", precision);
  return text.replace("-", "−");
}

// Returns the cleared context, scaled to CSS pixels, and its size.
export function clearCanvas(canvas, width = canvas.clientWidth, height = canvas.clientHeight) {
  const size = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  Object.assign(context, { font: `12px ${FONT_FAMILY}`, lineJoin: "round", lineCap: "round" });
  return { context, width, height };
}

export function drawLine(context, points, color, width, dash = []) {
  Object.assign(context, { strokeStyle: color, lineWidth: width });
  context.setLineDash(dash);
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
  context.setLineDash([]);
}

export function drawText(context, text, x, y, color, textAlign = "center") {
  Object.assign(context, { fillStyle: color, textAlign, textBaseline: "middle" });
  context.fillText(text, x, y);
}
