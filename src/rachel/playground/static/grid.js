// The Grid world tab: an arrow for each Q-value, the paths, the agent, and the last update's formula.
import { drawLineChart } from "./chart.js";
import { $, ARROW_KEYS, COLORS, FONT_FAMILY, MUTED_COLOR, TEXT_COLOR, clamp, clearCanvas, createElement } from "./dom.js";
import { drawLine, drawText, formatNumber, getButton, getRadioValue, setText } from "./dom.js";

const TILE_NAMES = ["empty", "trap", "goal", "start"];
const [TRAP, GOAL, START] = [1, 2, 3];
const ACTION_NAMES = ["up", "right", "down", "left"];
const ACTION_OFFSETS = Object.values(ARROW_KEYS);
const AGENT_COLOR = "#f0e442";
const LABEL_MARGIN = 18; // pixels for the row and column numbers
const MIN_DETAILED_TILE_SIZE = 14;
const MAX_LEVEL = 16; // color levels on each side of zero
const LEVEL_COLORS = Array.from({ length: 2 * MAX_LEVEL + 1 }, (_, index) => {
  const [zero, extreme] = [[217, 221, 227], index < MAX_LEVEL ? [213, 94, 0] : [0, 114, 178]];
  return `rgb(${zero.map((value, channel) => value + (extreme[channel] - value) * Math.abs(index / MAX_LEVEL - 1))})`;
});

export function createGridView(send) {
  const canvas = $("world");
  let [frame, layout, cursor, isCursorVisible] = [null, null, [0, 0], false];
  const editTile = () => send("place", { tile: cursor[1] * frame.settings.width + cursor[0], tile_type: getRadioValue("tile-type") });

  // Unlike pointerdown, click fires for neither a scroll gesture nor the secondary button.
  canvas.onclick = ({ offsetX, offsetY }) => {
    const [column, row] = [offsetX - layout.left, offsetY - layout.top].map((offset) => Math.floor(offset / layout.size));
    if (column < 0 || column >= frame.settings.width || row < 0 || row >= frame.settings.height) return;
    [cursor, isCursorVisible] = [[column, row], false];
    editTile();
  };
  canvas.onkeydown = (event) => {
    const offset = ARROW_KEYS[event.key];
    if (event.altKey || event.metaKey || !(offset || event.key === "Enter")) return;
    event.preventDefault();
    if (offset) cursor = cursor.map((value, axis) => value + offset[axis]);
    else editTile();
    isCursorVisible = true;
    draw(frame);
  };
  canvas.onfocus = canvas.onblur = () => {
    isCursorVisible = canvas.matches(":focus-visible");
    requestAnimationFrame(() => canvas.isConnected && draw(frame));
  };
  $("random-map").onclick = () => send("set", { settings: { map: "" } });
  $("remedy").onclick = () => send("reset", { settings: frame.stall.settings });

  function draw(newFrame) {
    frame = newFrame;
    const { width, height, map } = frame.settings;
    const values = new Float32Array(Uint8Array.from(atob(frame.values), (character) => character.charCodeAt(0)).buffer);
    const maxMagnitude = values.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0) || 1;
    const [column, row] = (cursor = [clamp(cursor[0], 0, width - 1), clamp(cursor[1], 0, height - 1)]);
    setText(getButton("toggle"), frame.running ? "Pause" : "Start");
    $("optimal-legend").hidden = !frame.optimalPath.length;
    $("random-map").hidden = !map;
    $("stall").hidden = !frame.stall;
    const texts = {
      score: formatNumber(frame.score),
      games: formatNumber(frame.games),
      steps: formatNumber(frame.steps),
      lowest: formatNumber(-maxMagnitude),
      highest: formatNumber(maxMagnitude),
      "greedy-path": `Greedy path: ${frame.greedyText}`,
      "optimal-path": `Optimal path: ${frame.optimalText}`,
      warnings: frame.warnings.join(" "),
      "stall-text": frame.stall?.text ?? "",
      remedy: frame.stall?.label ?? "",
      cursor: isCursorVisible ? `Column ${column + 1}, row ${row + 1}: ${TILE_NAMES[frame.tiles[row * width + column]]}. Enter changes it.` : "",
    };
    for (const [id, text] of Object.entries(texts)) setText($(id), text);
    $("formula").replaceChildren(...createFormula(frame));
    layout = drawWorld(frame, values.map((value) => value / maxMagnitude), isCursorVisible && cursor);
    drawLineChart($("chart"), [{ points: frame.curve, color: COLORS[0] }], { xLabel: "steps", logX: true, placeholder: "No game has ended yet." });
  }
  return draw;
}

// `values` are the Q-values, scaled to [-1, 1]. Returns the grid's position and tile size, in pixels.
function drawWorld(frame, values, cursor) {
  const { context, width, height } = clearCanvas($("world"));
  const { width: columnCount, height: rowCount } = frame.settings;
  const size = Math.min((width - LABEL_MARGIN - 2) / columnCount, (height - LABEL_MARGIN - 2) / rowCount, 110);
  const [left, top] = [(width + LABEL_MARGIN - size * columnCount) / 2, (height + LABEL_MARGIN - size * rowCount) / 2];
  const toPixels = (column, row) => [left + column * size, top + row * size];
  const getCenter = (tile, shift = 0) => toPixels((tile % columnCount) + 0.5 + shift, Math.floor(tile / columnCount) + 0.5 + shift);
  const isDetailed = size >= MIN_DETAILED_TILE_SIZE;

  const labelStep = [1, 5, 10].find((step) => step * size >= 18) ?? 20;
  for (let number = labelStep; number <= columnCount; number += labelStep) drawText(context, number, left + (number - 0.5) * size, top - 9, MUTED_COLOR);
  for (let number = labelStep; number <= rowCount; number += labelStep) drawText(context, number, left - 4, top + (number - 0.5) * size, MUTED_COLOR, "right");
  context.fillStyle = "#fafbfc";
  context.fillRect(left, top, size * columnCount, size * rowCount);
  if (isDetailed) {
    for (let column = 0; column <= columnCount; column++) drawLine(context, [toPixels(column, 0), toPixels(column, rowCount)], "#dde2e9", 1);
    for (let row = 0; row <= rowCount; row++) drawLine(context, [toPixels(0, row), toPixels(columnCount, row)], "#dde2e9", 1);
  }
  frame.tiles.forEach((tileType, tile) => {
    const [[x, y], isTerminal] = [getCenter(tile), frame.terminalTypes.includes(tileType)];
    if (tileType === TRAP || tileType === GOAL) {
      context.fillStyle = tileType === TRAP ? "#3b4554" : "#009e73";
      context.fillRect(x - size / 2, y - size / 2, size, size);
      context.font = `${size * (isTerminal ? 0.5 : 0.35)}px system-ui, sans-serif`;
      if (isDetailed) drawText(context, tileType === TRAP ? "✕" : "★", x, y + size * 0.03, "#fff");
    } else if (tileType === START && size >= 30) {
      context.font = `600 ${size * 0.2}px ${FONT_FAMILY}`;
      drawText(context, "S", x - size * 0.34, y - size * 0.32, MUTED_COLOR);
    }
    for (let action = 0; action < 4 && !isTerminal; action++) {
      const value = values[4 * tile + action];
      context.fillStyle = LEVEL_COLORS[MAX_LEVEL + Math.round(Math.sign(value) * Math.sqrt(Math.abs(value)) * MAX_LEVEL)];
      const [dx, dy] = ACTION_OFFSETS[action];
      // Small squares are much faster to fill than triangles, and look the same at that size.
      if (isDetailed) context.fill(createArrow(x, y, size, action));
      else context.fillRect(x + ((dx - 0.5) * size) / 3, y + ((dy - 0.5) * size) / 3, size / 3, size / 3);
    }
  });

  const lineWidth = Math.max(size * 0.055, 1.5);
  drawLine(context, frame.greedyPath.map((tile) => getCenter(tile)), TEXT_COLOR, lineWidth);
  drawLine(context, frame.optimalPath.map((tile) => getCenter(tile, 0.1)), "#b0468a", lineWidth * 1.15, [lineWidth * 1.6, lineWidth * 2.2]);
  const createCircle = (tile, radius) => {
    const path = new Path2D();
    path.arc(...getCenter(tile), Math.max(size * radius, 4), 0, 2 * Math.PI);
    return path;
  };
  const drawOutline = (path, strokeStyle, scale) => Object.assign(context, { strokeStyle, lineWidth: scale * lineWidth }).stroke(path);
  if (frame.update) {
    const arrow = createArrow(...getCenter(frame.update.tile), size, frame.update.action);
    drawOutline(arrow, TEXT_COLOR, 1.5);
    drawOutline(arrow, AGENT_COLOR, 0.8);
    if (frame.update.done) drawOutline(createCircle(frame.update.nextTile, 0.38), AGENT_COLOR, 0.8);
  }
  context.fillStyle = AGENT_COLOR;
  context.fill(createCircle(frame.tile, 0.17));
  drawOutline(createCircle(frame.tile, 0.17), TEXT_COLOR, 0.75);
  if (cursor) Object.assign(context, { strokeStyle: COLORS[0], lineWidth: 3 }).strokeRect(...toPixels(...cursor), size, size);
  return { left, top, size };
}

function createArrow(x, y, size, action) {
  const [[dx, dy], path] = [ACTION_OFFSETS[action], new Path2D()];
  const [tip, base, halfWidth] = [0.45 * size, 0.21 * size, 0.17 * size];
  path.moveTo(x + dx * tip, y + dy * tip);
  for (const side of [-halfWidth, halfWidth]) path.lineTo(x + dx * base + dy * side, y + dy * base + dx * side);
  path.closePath();
  return path;
}

function createFormula({ update, settings }) {
  const createLine = (text, className = "") => createElement("p", { className }, text);
  const format = (value) => formatNumber(value, 6);
  const formatFactor = (value) => (value < 0 ? `(${format(value)})` : format(value));
  const { agent, gamma, learning_rate: rate, width } = settings;
  const nextValue = settings.expected && agent !== "dyna-q" ? "E[Q(s′, ·)]" : "max Q(s′, ·)";
  const ruleText = agent === "q-learning" ? `Q(s, a) ← (1 − α) · Q(s, a) + α · (r + γ · ${nextValue})` : `Q(s, a) moves towards r + γ · ${nextValue}`;
  const rule = createLine(ruleText, "rule");
  if (!update) return [rule, createLine("Press Step to see one update with its numbers.")];

  const position = `column ${(update.tile % width) + 1}, row ${Math.floor(update.tile / width) + 1}`;
  const ending = update.terminated ? " That ended the game, so there is no future." : "";
  const lines = [createLine(`It went ${ACTION_NAMES[update.action]} from ${position}, and got ${format(update.reward)}.${ending}`), rule];
  const [target, targetText] = [update.reward + gamma * update.nextValue, `${format(update.reward)} + ${gamma} · ${formatFactor(update.nextValue)}`];
  if (agent !== "q-learning") {
    const change = `With ${agent === "dyna-q" ? "planning" : "replay"}, Q went from ${format(update.oldValue)} to ${format(update.newValue)}.`;
    return [...lines, createLine(`${targetText} = ${format(target)}`, "numbers"), createLine(change)];
  }
  const result = format(+((1 - rate) * update.oldValue + rate * target).toFixed(10));
  lines.push(createLine(`${result} = (1 − ${rate}) · ${formatFactor(update.oldValue)} + ${rate} · (${targetText})`, "numbers"));
  if (settings.carry_back && result !== format(update.newValue)) {
    lines.push(createLine(`It made this move before in this game, so carrying back took it on to ${format(update.newValue)}.`));
  }
  return lines;
}
