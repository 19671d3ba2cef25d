// The Curves tab: the points with a curve, decision regions or clusters, and the losses and dead units.
import { drawAxes, drawLineChart } from "./chart.js";
import { $, COLORS, TEXT_COLOR, clamp, clearCanvas, createElement } from "./dom.js";
import { drawLine, formatNumber, getButton, getRadioValue, setText } from "./dom.js";

const MARKER_CORNERS = [24, 4, 3, 5, 6, 4]; // each class has a shape as well as a color
const COLUMN_ROLES = ["x", "y", "label"];
const LOSS_NAMES = { curve: "Mean squared error", boundary: "Log loss", clusters: "Mean squared distance to the centre" };
const KMEANS_CAPTIONS = {
  initialized: "The crosses are the starting centres. Next, each point joins the nearest.",
  assigned: "Each point has joined its nearest centre. Next, the centres move.",
  moved: "Each centre has moved to the mean of its points. Next, the points choose again.",
  converged: "No point changes its cluster: the centres have settled.",
};

export function createCurvesView(send) {
  let [plot, task, shownColumns, shownClasses] = [];
  // Unlike pointerdown, click fires for neither a scroll gesture nor the secondary button.
  $("plane").onclick = ({ offsetX, offsetY }) => {
    const { x: left, y: top, width, height } = plot.area;
    if (offsetX < left || offsetX > left + width || offsetY < top || offsetY > top + height) return;
    const [x, y] = plot.toData(offsetX, offsetY);
    send("add", { x, y, label: task === "boundary" ? +getRadioValue("label") : 0 });
  };
  $("columns").onchange = () => send("columns", Object.fromEntries(COLUMN_ROLES.map((role) => [role, $(`column-${role}`).value])));
  return (frame) => {
    const { model, degree, activation } = frame.settings;
    task = frame.settings.task;
    const isKMeans = task === "clusters";
    const isPolynomial = !isKMeans && model === "polynomial";
    setText(getButton("toggle"), frame.running ? "Pause" : isKMeans ? "Run" : "Train");
    for (const command of ["toggle", "step", "reset"]) getButton(command).disabled = isPolynomial || !frame.hasFit;
    $("classes").hidden = task !== "boundary";
    $("columns").hidden = !frame.columns;
    const [classes, columns] = [frame.classNames, frame.columns].map((value) => JSON.stringify(value));
    if (classes !== shownClasses) showClasses(frame.classNames);
    if (columns !== shownColumns && frame.columns) showColumns(frame.columns);
    [shownClasses, shownColumns] = [classes, columns];
    const validationCaption = frame.isValidation.includes(true) ? " Hollow points validate: the model never trains on them." : "";
    setText($("caption"), KMEANS_CAPTIONS[frame.phase] ?? `Click to add a point.${validationCaption}`);
    const percents = frame.principalAxes?.ratios.map((ratio) => Math.round(100 * ratio));
    setText($("variance"), percents ? `The thick axis holds ${percents[0]}% of the variance, and the thin one ${percents[1]}%.` : "");
    setText($("warnings"), frame.messages.join(" "));
    showDeadUnits(activation === "relu" ? (frame.layers ?? []) : []);

    setText($("chart-title"), LOSS_NAMES[task]);
    for (const name of ["training", "validation"]) {
      const point = isPolynomial ? frame[name].find(([x]) => x === degree) : frame[name].at(-1);
      setText($(name), point ? formatNumber(point[1]) : "–");
    }
    const lines = [{ points: frame.training, color: COLORS[0] }, { points: frame.validation, color: COLORS[1], dash: [5, 6] }];
    drawLineChart($("chart"), lines, {
      xLabel: isKMeans ? "step" : isPolynomial ? "degree" : "epoch",
      logX: !isKMeans && !isPolynomial,
      logY: !isKMeans,
      markedX: isPolynomial && degree,
      placeholder: frame.hasFit ? `Press ${isKMeans ? "Step" : "Train"}.` : "Add more points.",
    });
    plot = drawPlane(frame);
  };
}

// The legend of the classes, which also selects the class of a new point.
function showClasses(names) {
  const labels = names.map((name, index) => {
    const marker = createElement("canvas");
    drawMarker(clearCanvas(marker, 16, 16).context, 8, 8, index, COLORS[index], false, 5.5);
    return createElement("label", {}, createElement("input", { type: "radio", name: "label", value: index, checked: index === 0 }), marker, name);
  });
  $("classes").replaceChildren($("classes").firstElementChild, ...labels);
}

function showColumns({ numbers, labels, selected }) {
  COLUMN_ROLES.forEach((role, index) => {
    const options = (role === "label" ? labels : numbers).map((value) => createElement("option", { value }, value || "none"));
    $(`column-${role}`).replaceChildren(...options);
    $(`column-${role}`).value = selected[index];
  });
}

// Each layer is [unit count, dead unit count].
function showDeadUnits(layers) {
  $("units-card").hidden = !layers.length;
  const [unitCount, deadCount] = [0, 1].map((field) => layers.reduce((sum, layer) => sum + layer[field], 0));
  setText($("dead"), `Dead units: ${deadCount} of ${unitCount}`);
  const createDots = ([length, count]) => Array.from({ length }, (_, index) => createElement("i", { className: index < count ? "dead" : "" }));
  $("units").replaceChildren(...layers.map((layer) => createElement("div", {}, ...createDots(layer))));
}

function drawPlane(frame) {
  const [[[left, bottom], [right, top]], [xLabel, yLabel]] = [frame.bounds, frame.axisLabels];
  const plot = drawAxes($("plane"), [left, right], [bottom, top], { xLabel, yLabel, hasEqualScales: frame.hasEqualScales });
  const { context, area, toPixels } = plot;
  context.save();
  context.beginPath();
  context.rect(area.x, area.y, area.width, area.height);
  context.clip();
  if (frame.regions) context.drawImage(createRegionImage(frame.regions), area.x, area.y, area.width, area.height);
  if (frame.curve) drawLine(context, frame.curve.map(toPixels).map(([x, y]) => [x, clamp(y, -1e4, 1e4)]), TEXT_COLOR, 2.5);
  const { task } = frame.settings;
  frame.points.forEach((point, index) => {
    const group = task === "boundary" ? point[2] : (frame.labels?.[index] ?? 0);
    const color = task === "clusters" && !frame.labels ? "#9aa4b1" : COLORS[group];
    drawMarker(context, ...toPixels(point), group, color, frame.isValidation[index], frame.points.length > 400 || area.width < 400 ? 3.4 : 5);
  });
  frame.centers?.map(toPixels).forEach(([x, y], index) => {
    for (const [color, width] of [[TEXT_COLOR, 9], ["#fff", 6], [COLORS[index], 3.5]]) {
      for (const slope of [-9, 9]) drawLine(context, [[x - 9, y - slope], [x + 9, y + slope]], color, width);
    }
  });
  frame.principalAxes?.vectors.forEach((vector, index) => {
    const ends = [-2, 2].map((scale) => toPixels(vector.map((value, axis) => frame.principalAxes.mean[axis] + scale * value)));
    drawLine(context, ends, "#7a2f62", index ? 2 : 4);
  });
  context.restore();
  return plot;
}

function drawMarker(context, x, y, group, color, isHollow, radius) {
  const cornerCount = MARKER_CORNERS[group];
  const distance = radius * (cornerCount < 5 ? 1.25 : 1);
  context.beginPath();
  for (let corner = 0; corner < cornerCount; corner++) {
    const angle = (2 * Math.PI * (corner + (group === 1 ? 0.5 : 0))) / cornerCount;
    context.lineTo(x + distance * Math.sin(angle), y - distance * Math.cos(angle));
  }
  context.closePath();
  Object.assign(context, { fillStyle: isHollow ? "#fff" : color, strokeStyle: isHollow ? color : "#fff", lineWidth: isHollow ? 1.8 : 0.8 });
  context.fill();
  context.stroke();
}

function createRegionImage({ classes, margins, size: [width, height] }) {
  const [canvas, image] = [new OffscreenCanvas(width, height), new ImageData(width, height)];
  const channels = COLORS.map((color) => [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16)));
  for (let pixel = 0; pixel < classes.length; pixel++) image.data.set([...channels[classes[pixel]], 6 + 7 * margins[pixel]], 4 * pixel);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}
