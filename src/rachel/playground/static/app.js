// Connects the view that the URL names to its session on the server, and keeps the URL in step with its settings.
import { createCurvesView } from "./curves.js";
import { $, getButton, setText } from "./dom.js";
import { createGamesView } from "./games.js";
import { createGridView } from "./grid.js";
import { Menu } from "./menu.js";

// Each function takes `send(command, parameters)`, attaches the view's handlers, and returns `draw(frame)`.
const VIEWS = { grid: createGridView, games: createGamesView, curves: createCurvesView };
const DISCONNECTED_MESSAGE = "The connection to Rachel is lost. Reload the page once it runs again.";
const MIN_MESSAGE_MILLISECONDS = 1000;
// Session storage belongs to one browser tab, and survives reloads and navigation.
const sessionId = (sessionStorage.sessionId ??= crypto.randomUUID());
let connection = null;

class Connection {
  constructor(viewName, settings, isLink) {
    Object.assign(this, { viewName, commandCount: 0, paintCount: 0, unpaintedFrames: 0, frame: null, messageTime: 0, isLost: false });
    const stage = $("stage");
    for (const name of ["ready", "answered"]) delete stage.dataset[name];
    stage.replaceChildren($(`${viewName}-view`).content.cloneNode(true));
    $("menu").replaceChildren();
    for (const button of stage.querySelectorAll("[data-command]")) button.onclick = () => this.send(button.dataset.command);
    if ($("file")) $("file").onchange = ({ target }) => this.upload(target);
    for (const command of ["undo", "redo"]) Object.assign($(command), { disabled: true, onclick: () => this.send(command) });
    this.draw = VIEWS[viewName]((command, parameters) => this.send(command, parameters));
    this.showMessage("");

    this.socket = new WebSocket(`ws://${location.host}/view/${viewName}?session=${sessionId}`);
    this.socket.onopen = () => this.send("open", { settings, is_link: isLink });
    this.socket.onclose = () => {
      this.isLost = true;
      stage.ariaBusy = false;
      this.showMessage("");
    };
    this.socket.onmessage = ({ data }) => {
      const message = JSON.parse(data);
      if (!message.controls) return this.receiveFrame(message);
      this.maxUploadBytes = message.maxUploadBytes;
      this.menu = new Menu(message.controls, (changed) => this.send("set", { settings: changed }));
    };
  }

  send(command, parameters = {}) {
    if (this.socket.readyState !== WebSocket.OPEN) return;
    // Leaving an invalid input by clicking a button must not erase the message that the input has just caused.
    if (command === "set" || performance.now() - this.messageTime > MIN_MESSAGE_MILLISECONDS) this.showMessage("");
    this.socket.send(JSON.stringify({ do: command, number: ++this.commandCount, ...parameters }));
    $("stage").dataset.sent = this.commandCount;
    $("stage").ariaBusy = true;
  }

  upload(input) {
    const [file] = input.files;
    if (!file) return;
    this.showMessage("");
    if (file.size > this.maxUploadBytes) this.showMessage(`The file is larger than the limit of ${this.maxUploadBytes / 1e6} MB.`);
    else {
      const reader = new FileReader();
      reader.onload = () => this.send("upload", { name: file.name, content: reader.result.split(",")[1] ?? "" });
      reader.onerror = () => this.showMessage(`${file.name} cannot be read.`);
      reader.readAsDataURL(file);
    }
    input.value = "";
  }

  showMessage(text) {
    if (text) this.messageTime = performance.now();
    setText($("message"), this.isLost ? DISCONNECTED_MESSAGE : text);
  }

  // Of the frames that arrive between two paints, only the last is drawn.
  receiveFrame(frame) {
    this.frame = frame.settings ? frame : this.frame && { ...this.frame, ...frame };
    if (frame.message) this.showMessage(frame.message);
    if (this.unpaintedFrames++ === 0) requestAnimationFrame(() => this.paint());
  }

  paint() {
    for (; this.unpaintedFrames > 0; this.unpaintedFrames--) if (this.socket.readyState === WebSocket.OPEN) this.socket.send("drawn");
    if (connection !== this || !this.frame) return;
    const { settings, urlSettings, answered, hasAgent } = this.frame;
    const isCurrent = answered === this.commandCount;
    Object.assign($("stage").dataset, { ready: "", frames: ++this.paintCount, answered });
    $("stage").ariaBusy = !isCurrent && !this.isLost;
    if (isCurrent) this.menu.showSettings(settings, this.frame.choices);
    setText($("undo"), `Undo ${this.frame.undo}`.trim());
    $("redo").title = `Redo ${this.frame.redo}`.trim();
    for (const command of ["undo", "redo"]) $(command).disabled = !this.frame[command];
    const downloadUrl = `/view/${this.viewName}/agent?session=${sessionId}`;
    if (hasAgent && $("download")) Object.assign($("download"), { href: downloadUrl, download: `${this.frame.downloadName ?? "gridworld"}.rachel` });
    else $("download")?.removeAttribute("href");
    this.draw(this.frame);
    // The state marks the history entry as a record of this session, as opposed to a link to apply.
    const hash = `#${this.viewName}?${new URLSearchParams(urlSettings)}`;
    if (location.hash === this.hash && (hash !== this.hash || history.state !== sessionId)) history.replaceState(sessionId, "", (this.hash = hash));
  }

  close() {
    this.socket.onopen = this.socket.onclose = this.socket.onmessage = null;
    this.socket.close();
  }
}

function openView() {
  const [requestedName, query] = location.hash.slice(1).split("?");
  const viewName = Object.hasOwn(VIEWS, requestedName) ? requestedName : "grid";
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${viewName}` ? "page" : null;
  connection?.close();
  connection = new Connection(viewName, Object.fromEntries(new URLSearchParams(query)), history.state !== sessionId);
  connection.hash = location.hash;
}

// The control that the pointer focused. Space must not activate that one again.
let clickedControl = null;
addEventListener("pointerdown", ({ target }) => (clickedControl = target.closest("button, label")));
addEventListener("focusin", ({ target }) => clickedControl?.contains(target) || (clickedControl = null));

function handleSpace(event) {
  const { target } = event;
  const isToggleable = target.matches("button, [type=checkbox], [type=radio], [type=file]");
  if (target.matches("[type=text], #scene button, #stage select") || (isToggleable && !clickedControl?.contains(target))) return;
  event.preventDefault();
  if (isToggleable) target.blur();
  if (event.repeat) return;
  const [toggle, settings] = [getButton("toggle"), connection.menu?.takeTypedSettings() ?? {}];
  // Space starts and pauses. It never replaces a trained agent.
  const canToggle = !toggle.disabled && !toggle.hasAttribute("data-discards-work");
  connection.send(canToggle ? "toggle" : "set", { settings });
}

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.altKey) return;
  if (event.ctrlKey || event.metaKey) {
    if (event.key.toLowerCase() !== "z" || event.target.matches("[data-is-typing]")) return;
    event.preventDefault();
    $(event.shiftKey ? "redo" : "undo").click();
  } else if (event.key === " ") handleSpace(event);
  else if (["ArrowUp", "ArrowDown"].includes(event.key) && !event.target.matches("#stage select, [type=radio]")) {
    event.preventDefault();
    connection.menu?.focusFirst();
  }
});
document.querySelector("nav").onclick = (event) => event.target.ariaCurrent && event.preventDefault();
$("message").onclick = () => connection.showMessage("");
addEventListener("hashchange", openView);
addEventListener("pageshow", (event) => event.persisted && openView()); // the back-forward cache closes sockets
addEventListener("resize", () => connection.paint());
openView();
