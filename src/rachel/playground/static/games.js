// The Games tab: the learning curve, and the parts that the server describes (see scenes.py). No game is known here.
import { drawLineChart } from "./chart.js";
import { $, ARROW_KEYS, COLORS, createElement, formatNumber, getButton, setText } from "./dom.js";

export function createGamesView(send) {
  let logKey = "";
  $("scene").onclick = ({ target }) => {
    const button = target.closest("button");
    if (button && button.ariaDisabled !== "true") send("move", { action: +button.dataset.action });
  };
  $("scene").onkeydown = (event) => {
    const [offset, button] = [ARROW_KEYS[event.key], event.target.closest("button")];
    if (!offset || !button || event.altKey || event.metaKey) return;
    event.preventDefault();
    const siblings = [...button.parentNode.children];
    siblings[siblings.indexOf(button) + offset[0] + offset[1] * (button.parentNode.dataset.columnCount ?? 1)]?.focus();
  };
  return (frame) => {
    const { chart, log } = frame;
    const isTraining = frame.progress !== null;
    setText(getButton("toggle"), frame.running ? "Pause" : isTraining ? "Go on" : frame.hasAgent ? "Train again" : "Train");
    getButton("toggle").toggleAttribute("data-discards-work", frame.hasAgent && !isTraining);
    setText(getButton("watch"), frame.watching ? "Stop watching" : "Watch the agent");
    getButton("watch").disabled = !frame.hasAgent;
    $("log-notice").hidden = !frame.withholdsMoves;
    getButton("reload").hidden = !frame.canReload;
    Object.assign($("progress"), { hidden: !isTraining, value: frame.progress ?? 0 });
    for (const id of ["summary", "status", "returns", "error", "notice", "description"]) setText($(id), frame[id]);
    setText($("steps"), formatNumber(frame.steps));
    setText($("chart-title"), chart.title);
    updateScene(frame);
    if (logKey !== (logKey = JSON.stringify(log))) {
      $("log").replaceChildren(...log.map((text) => createElement("li", {}, text)));
      Object.assign($("log"), { start: frame.moveCount - log.length + 1, scrollTop: $("log").scrollHeight });
    }
    const reference = chart.optimum === null ? null : { value: chart.optimum, label: `optimum: ${formatNumber(chart.optimum)}${chart.unit}` };
    const placeholder = isTraining ? "" : frame.hasAgent ? "No learning curve." : "Press Train.";
    drawLineChart($("chart"), [{ points: chart.points, color: COLORS[0] }], { xLabel: chart.xLabel, logX: true, logY: chart.logY, reference, placeholder });
  };
}

// Elements are updated in place, and buttons are never `disabled`, so that a move keeps the keyboard focus.
function resizeChildren(parent, count, createChild) {
  while (parent.children.length > count) parent.lastChild.remove();
  while (parent.children.length < count) parent.append(createChild());
  return [...parent.children];
}

function updateScene({ scene, actions, hints }) {
  const hadFocus = $("scene").contains(document.activeElement);
  const cellActions = new Set(scene.flatMap(({ cells }) => cells ?? []).map((cell) => cell?.action));
  const buttons = actions.filter(([action]) => !cellActions.has(action)).map(([action, text]) => ({ action, text }));
  const parts = [...scene, { type: "actions", cells: buttons }];
  const sections = resizeChildren($("scene"), parts.length, () => createElement("section", {}, createElement("h3"), createElement("div", {}, createElement("div"))));
  parts.forEach((part, index) => {
    const section = sections[index];
    const content = section.lastChild.firstChild;
    if (section.dataset.type !== part.type) content.replaceChildren();
    section.dataset.type = part.type;
    setText(section.firstChild, part.title ?? "");
    content.className = [part.type, part.shape].filter(Boolean).join(" ");
    if (part.cells) updateCells(content, part, new Map(actions), hints);
    else if (part.rows) updateFields(content, part.rows);
    else setText(content, part.text);
  });
  if (hadFocus && !$("scene").contains(document.activeElement)) $("scene").querySelector("[aria-disabled=false]")?.focus();
}

function updateFields(content, rows) {
  const texts = rows.flat();
  resizeChildren(content, texts.length, () => createElement("span")).forEach((element, index) => setText(element, texts[index]));
}

function updateCells(content, { type, cells, columnCount }, actionNames, hints) {
  if (columnCount) {
    content.dataset.columnCount = columnCount;
    content.parentNode.style.setProperty("--columns", columnCount);
    content.parentNode.style.setProperty("--rows", cells.length / columnCount);
  } else delete content.dataset.columnCount;
  // Where several empty cells play one action, as in a column of Connect Four, the last shows its hint.
  const hintIndices = new Map(cells.flatMap((cell, index) => (cell?.text === "" ? [[cell.action, index]] : [])));
  const buttons = resizeChildren(content, cells.length, () => createElement("button", {}, createElement("span"), createElement("small")));
  cells.forEach((cell, index) => {
    const { action = null, text = "", label, color, changed, highlight } = cell ?? { label: type === "hand" ? "A card, face down" : "" };
    const [button, hint] = [buttons[index], (hintIndices.get(action) ?? index) === index ? hints[action] : null];
    const classes = { [color]: color, blank: !cell, best: hint?.best, changed, highlight, unavailable: action !== null && actionNames.size && !actionNames.has(action) };
    button.className = Object.keys(classes).filter((name) => classes[name]).join(" ");
    button.style.setProperty("--length", Math.max(...text.split("\n").map((line) => [...line.replaceAll("\ufe0e", "")].length), 1));
    button.ariaLabel = [label || text || actionNames.get(action), hint?.text, hint?.best && "best"].filter(Boolean).join(", ");
    button.ariaDisabled = !actionNames.has(action);
    button.title = type === "actions" ? "" : (actionNames.get(action) ?? "");
    button.tabIndex = action === null ? -1 : 0;
    button.dataset.action = action;
    setText(button.firstChild, text);
    setText(button.lastChild, hint?.text ?? "");
  });
}
