// The settings menu. ↑ and ↓ choose a row, and ← and → change its value.
import { $, ARROW_KEYS, clamp, createElement } from "./dom.js";

export class Menu {
  constructor(controls, onChange) {
    Object.assign(this, { onChange, rows: [] });
    const form = $("menu");
    for (const control of controls.filter(({ group }) => group)) {
      if (control.group !== this.rows.at(-1)?.control.group) form.append(createElement("h2", {}, control.group));
      const input = createInput(control);
      input.onchange = () => this.commit(input);
      input.oninput = () => (input.dataset.isTyping = "");
      input.onblur = () => "isTyping" in input.dataset && this.commit(input);
      const label = createElement("label", { hidden: true }, createElement("span", {}, control.label), input);
      this.rows.push({ control, input, label });
      form.append(label);
    }
    form.append(createElement("p", {}, "↑ ↓ choose, ← → change, space starts."));
    form.onsubmit = (event) => event.preventDefault();
    form.onkeydown = (event) => this.handleKey(event);
  }

  commit(input) {
    this.onChange(takeValue(input));
  }

  // Returns the values that have been typed but not yet committed.
  takeTypedSettings() {
    return Object.assign({}, ...this.rows.filter(({ input }) => "isTyping" in input.dataset).map(({ input }) => takeValue(input)));
  }

  // `choices` has the current options of each setting whose options vary. A setting with only one is hidden.
  showSettings(settings, choices = {}) {
    for (const { control, input, label } of this.rows) {
      const options = choices[control.name];
      if (options && options.length !== input.length) input.replaceChildren(...options.map(createOption));
      label.hidden = options?.length === 1 || !Object.entries(control.when).every(([name, values]) => values.includes(settings[name]));
      const [property, value] = input.type === "checkbox" ? ["checked", settings[control.name]] : ["value", `${settings[control.name]}`];
      if (!("isTyping" in input.dataset) && input[property] !== value) input[property] = value;
    }
  }

  focusFirst() {
    this.rows[0].input.focus();
  }

  handleKey(event) {
    const visibleRows = this.rows.filter(({ label }) => !label.hidden);
    const index = visibleRows.findIndex(({ input }) => input === event.target);
    if (index < 0 || !ARROW_KEYS[event.key] || event.altKey || event.metaKey) return;
    const [valueStep, rowStep] = ARROW_KEYS[event.key];
    const { control, input } = visibleRows[index];
    if (valueStep && (input.type === "text" || "isTyping" in input.dataset)) return; // the keys move the caret
    event.preventDefault();
    if (rowStep) return visibleRows.at((index + rowStep) % visibleRows.length).input.focus();
    if (input.type === "checkbox") input.checked = valueStep > 0;
    else if (input.type === "number") input.value = clamp(+(+input.value + valueStep * control.step).toPrecision(10), control.low, control.high);
    else input.selectedIndex = clamp(input.selectedIndex + valueStep, 0, input.length - 1);
    this.commit(input);
  }
}

function takeValue(input) {
  delete input.dataset.isTyping;
  return { [input.name]: input.type === "checkbox" ? input.checked : input.value };
}

const createOption = ([value, text]) => createElement("option", { value }, text);

function createInput({ name, default: defaultValue, choices, step }) {
  if (choices.length) return createElement("select", { name }, ...choices.map(createOption));
  const type = { boolean: "checkbox", string: "text", number: "number" }[typeof defaultValue];
  return createElement("input", { name, type, step });
}
