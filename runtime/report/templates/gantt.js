// Draws every run's Gantt chart on one time scale, in nanoseconds. A frame costs by the pixel, not by the chunk.
"use strict";
const { styles, kernels, runs } = JSON.parse(document.getElementById("data").textContent);
const canvases = [...document.querySelectorAll("canvas")];
const tip = document.getElementById("tip");
const LEFT = 96, RIGHT = 24, AXIS = 22, NARROWEST = 200;
const end = Math.max(NARROWEST, ...runs.map((run) => run.end));
let from = 0, span = end, pending = false;

const plotWidth = (canvas) => Math.max(1, canvas.clientWidth - LEFT - RIGHT);
const timeAt = (canvas, x) => from + ((x - LEFT) / plotWidth(canvas)) * span;

function timeText(time, precision) {
  const [size, unit] = time >= 1e9 ? [1e9, "s"] : time >= 1e6 ? [1e6, "ms"] : [1e3, "µs"];
  return `${(time / size).toFixed(Math.min(9, Math.max(0, Math.ceil(Math.log10(size / precision)))))} ${unit}`;
}

// The first bar that ends after a time. `bars` holds starts and ends in turn.
function firstAfter(bars, time, low = 0) {
  let high = bars.length / 2;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (bars[2 * middle + 1] > time) high = middle;
    else low = middle + 1;
  }
  return low;
}

function drawStrip(pen, run, strip, width) {
  const { bars, top, height } = strip, scale = width / span;
  for (let index = firstAfter(bars, from); 2 * index < bars.length && bars[2 * index] < from + span; ) {
    const left = Math.max(0, (bars[2 * index] - from) * scale);
    const right = Math.min(width, (bars[2 * index + 1] - from) * scale), across = right - left;
    const [name, colour] = strip.kind === "kernel" ? kernels[run.chunks[strip.chunks[index]][0]] : ["", styles[strip.kind]];
    pen.fillStyle = colour;
    if (across >= 1 || strip.kind !== "idle") pen.fillRect(LEFT + left, top, across > 3 ? across - 0.5 : Math.max(1, across), height);
    if (name && across > 20 && pen.measureText(name).width + 6 < across) {
      pen.fillStyle = "#fff";
      pen.fillText(name, LEFT + left + 3, top + height / 2);
    }
    index = firstAfter(bars, from + Math.max(right, Math.floor(left) + 1) / scale, index + 1);
  }
}

function draw(canvas, run) {
  const last = run.strips.at(-1), bottom = last.top + last.height, width = plotWidth(canvas);
  canvas.style.height = `${bottom + AXIS}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = (bottom + AXIS) * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  for (const strip of run.strips) drawStrip(pen, run, strip, width);
  pen.fillStyle = "#444";
  pen.textAlign = "right";
  for (const strip of run.strips) pen.fillText(strip.label, LEFT - 6, strip.top + strip.height / 2 + 1);
  pen.textAlign = "center";
  const least = (span * 90) / width, unit = 10 ** Math.floor(Math.log10(least));
  const step = unit * [1, 2, 5, 10].find((each) => unit * each >= least);
  for (let count = Math.ceil(from / step); count * step <= from + span; count++) {
    const x = LEFT + ((count * step - from) / span) * width;
    pen.fillRect(x, bottom + 2, 1, 4);
    pen.fillText(timeText(count * step, step), x, bottom + 14);
  }
}

function drawAll() {
  pending = false;
  canvases.forEach((canvas, index) => draw(canvas, runs[index]));
  const view = document.getElementById("view");
  if (view) view.textContent = `${timeText(from, span / 100)} to ${timeText(from + span, span / 100)}`;
}

function show(newFrom, newSpan = span) {
  span = newSpan;
  from = Math.min(Math.max(0, newFrom), end - span);
  if (!pending) requestAnimationFrame(drawAll);
  pending = true;
}

// A factor of 0 shows all.
function zoom(factor, around = from + span / 2) {
  const newSpan = factor ? Math.min(end, Math.max(NARROWEST, span * factor)) : end;
  show(around - ((around - from) * newSpan) / span, newSpan);
}

function describe(canvas, run, x, y) {
  const time = timeAt(canvas, x), slack = (2 * span) / plotWidth(canvas);
  for (const strip of [...run.strips].reverse()) {
    const { bars, kind } = strip;
    const index = [time, time - slack].map((each) => firstAfter(bars, each)).find((each, late) => bars[2 * each] <= time + late * slack);
    if (x < LEFT || y < strip.top || y > strip.top + strip.height || index === undefined) continue;
    const start = bars[2 * index], length = bars[2 * index + 1] - start;
    const times = `${timeText(length, length / 100 || 1)} from ${timeText(start, length / 100 || 1)}`;
    if (kind === "idle") return `idle\n${times}`;
    const [kernel, task, device, offset, size, bytesIn, bytesOut] = run.chunks[strip.chunks[index]];
    return `${task} ${kernels[kernel][0]} on ${device}: ${kind === "critical" ? "on the critical path" : kind}\n${times}\n` +
      `work-items ${size.join("x")} at ${offset.join(", ")}\n${bytesIn.toLocaleString()} bytes in, ${bytesOut.toLocaleString()} out`;
  }
  return "";
}

canvases.forEach((canvas, index) => {
  let held = null; // the time under the pointer, while it drags
  canvas.addEventListener("wheel", (event) => {
    const factor = Math.exp(event.deltaY * (event.deltaMode ? 0.05 : 0.002));
    if (factor > 1 && span === end) return; // the page scrolls instead
    event.preventDefault();
    zoom(factor, timeAt(canvas, event.offsetX));
    show(from + (event.deltaX / plotWidth(canvas)) * span);
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => {
    held = timeAt(canvas, event.offsetX);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("lostpointercapture", () => (held = null));
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("dblclick", () => zoom(0));
  canvas.addEventListener("pointermove", (event) => {
    if (held !== null) show(from + held - timeAt(canvas, event.offsetX));
    tip.textContent = held === null ? describe(canvas, runs[index], event.offsetX, event.offsetY) : "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  });
});
addEventListener("keydown", (event) => {
  const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: 0 }[event.key], shift = { ArrowLeft: -0.2, ArrowRight: 0.2 }[event.key];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (factor !== undefined) zoom(factor);
  if (shift) show(from + shift * span);
});
for (const button of document.querySelectorAll("button")) button.addEventListener("click", () => zoom(Number(button.dataset.zoom)));
addEventListener("resize", drawAll);
drawAll();
