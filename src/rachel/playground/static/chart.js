// Axes and line charts.
import { MUTED_COLOR, clearCanvas, drawLine, drawText } from "./dom.js";

// Returns about `count` round values from `low` to `high`, at least `minStep` apart.
function computeTicks(low, high, count, minStep = 0) {
  const roughStep = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(roughStep));
  const step = Math.max(minStep, power * [1, 2, 5, 10].find((factor) => factor * power >= roughStep));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(Math.floor(high / step) - first + 1, 0) }, (_, index) => +((first + index) * step).toPrecision(15));
}

function computeLogTicks(low, high, count, minStep = 0) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.floor(Math.log10(high))];
  const stride = Math.ceil((last - first) / (count + 1)) || 1;
  const exponents = Array.from({ length: Math.floor((last - first) / stride) + 1 }, (_, index) => last - index * stride);
  const factors = 3 * Math.log10(high / low) <= count + 1 ? [1, 2, 5] : [1];
  const ticks = exponents.flatMap((exponent) => factors.map((factor) => +`${factor}e${exponent}`)).filter((value) => value >= low && value <= high);
  return ticks.length >= 2 ? ticks : computeTicks(low, high, count, minStep);
}

// Labels are exact, so no two are equal. A suffix is used if it suits all ticks, and years get no separator.
export function formatTicks(ticks) {
  const isCompact = ticks.some((value) => Math.abs(value) >= 1e4) && ticks.every((value) => value === +value.toPrecision(3));
  const options = { notation: isCompact ? "compact" : "standard", maximumSignificantDigits: 15, useGrouping: "min2" };
  const isExtreme = (value) => value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15);
  return ticks.map((value) => (isExtreme(value) ? value.toExponential() : (value + 0).toLocaleString("en", options)).replace("-", "−"));
}

// Draws the axes. Returns the context, the plot area, and conversions between data and pixel coordinates.
export function drawAxes(canvas, [left, right], [bottom, top], { xLabel = "", yLabel = "", logX, logY, integerX, hasEqualScales } = {}) {
  const { context, width, height } = clearCanvas(canvas);
  const measureWidest = (labels) => Math.max(0, ...labels.map((text) => context.measureText(text).width));
  const area = { y: 7, height: height - 41 };
  if (hasEqualScales) area.height = Math.min(area.height, ((width - 60) * (top - bottom)) / (right - left));
  const yTicks = (logY ? computeLogTicks : computeTicks)(bottom, top, Math.max(area.height / 48, 3));
  const yLabels = formatTicks(yTicks);
  area.x = Math.max(measureWidest(yLabels), 24) + (yLabel ? 26 : 10);
  area.width = width - area.x - 18;
  if (hasEqualScales) {
    const scale = Math.min(area.width / (right - left), area.height / (top - bottom));
    Object.assign(area, { width: scale * (right - left), height: scale * (top - bottom) });
    area.y += (height - 41 - area.height) / 2;
  }
  const [scaleX, scaleY] = [logX, logY].map((isLogarithmic) => (isLogarithmic ? Math.log : Number));
  const toX = (value) => area.x + ((scaleX(value) - scaleX(left)) / (scaleX(right) - scaleX(left))) * area.width;
  const toY = (value) => area.y + ((scaleY(top) - scaleY(value)) / (scaleY(top) - scaleY(bottom))) * area.height;
  const baseline = area.y + area.height;
  yTicks.forEach((value, index) => {
    drawLine(context, [[area.x, toY(value)], [area.x + area.width, toY(value)]], "#eaedf1", 1);
    drawText(context, yLabels[index], area.x - 6, toY(value), MUTED_COLOR, "right");
  });
  const computeXTicks = (spacing) => (logX ? computeLogTicks : computeTicks)(left, right, Math.max(area.width / spacing, 2), integerX ? 1 : 0);
  const xTicks = computeXTicks(Math.max(55, measureWidest(formatTicks(computeXTicks(55))) + 20));
  formatTicks(xTicks).forEach((text, index) => drawText(context, text, toX(xTicks[index]), baseline + 11, MUTED_COLOR));
  drawLine(context, [[area.x, baseline], [area.x + area.width, baseline]], "#9aa4b1", 1);
  drawText(context, xLabel, area.x + area.width / 2, baseline + 27, MUTED_COLOR);
  context.save();
  context.rotate(-Math.PI / 2);
  drawText(context, yLabel, -area.y - area.height / 2, 7, MUTED_COLOR);
  context.restore();
  const toData = (x, y) => [left + ((x - area.x) / area.width) * (right - left), top - ((y - area.y) / area.height) * (top - bottom)];
  return { context, area, toData, toPixels: ([x, y]) => [toX(x), toY(y)] };
}

// Each line is { points, color, dash }. `reference` is a labelled horizontal line, and `markedX` a highlighted x.
export function drawLineChart(canvas, lines, { reference, markedX, placeholder = "", ...options }) {
  const minY = options.logY ? 1e-9 : -Infinity;
  lines = lines.map((line) => ({ ...line, points: line.points.map(([x, y]) => [x, Math.max(y, minY)]) }));
  const points = lines.flatMap((line) => line.points);
  if (!points.length) {
    const { context, width, height } = clearCanvas(canvas);
    return drawText(context, placeholder, width / 2, height / 2, MUTED_COLOR);
  }
  const [xs, ys] = [points.map(([x]) => x), points.map(([, y]) => y).concat(reference ? [reference.value] : [])];
  const [low, high, left] = [Math.min(...ys), Math.max(...ys), Math.min(...xs)];
  const margin = Math.max(0.08 * (high - low), 1e-3 * Math.abs(high)) || 1;
  const yRange = options.logY ? [low / (reference ? 1.5 : 1.25), high * 1.15] : [low - margin, high + margin];
  const { context, area, toPixels } = drawAxes(canvas, [left, Math.max(...xs, left + 1)], yRange, { integerX: true, ...options });
  if (markedX) drawLine(context, yRange.map((y) => toPixels([markedX, y])), "#1c24301f", 9);
  if (reference) {
    const y = toPixels([left, reference.value])[1];
    drawLine(context, [[area.x, y], [area.x + area.width, y]], "#d55e00", 2, [6, 6]);
    drawText(context, reference.label, area.x + 6, y + 12, "#9a4300", "left");
  }
  for (const { points, color, dash } of lines) {
    const path = points.map(toPixels);
    if (path.length === 1) drawLine(context, [path[0], [path[0][0] + 0.1, path[0][1]]], color, 7);
    else drawLine(context, path, color, 2.2, dash);
  }
}
