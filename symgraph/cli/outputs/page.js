// Shows the map that page.py wrote. Points are written straight into a canvas's pixels, which needs no GPU.
// Users' text only ever goes through textContent, Option and fillText, so it cannot become markup.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const canvas = element("map"), context = canvas.getContext("2d"), tip = element("tip");
const MOST_WHILE_MOVING = 150000; // points; all are drawn when the map comes to rest
const PLAIN = { colours: ["#1f77b4"] };

async function unpack(text) {
  const letters = atob(text), bytes = new Uint8Array(letters.length);
  for (let k = 0; k < bytes.length; k++) bytes[k] = letters.charCodeAt(k);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The least and the greatest of the finite values.
function range(values) {
  let low = Infinity, high = -Infinity;
  for (let k = 0; k < values.length; k++) {
    if (Number.isFinite(values[k])) (low = Math.min(low, values[k])), (high = Math.max(high, values[k]));
  }
  return low <= high ? [low, high] : [0, 0];
}

const rounded = (value) => String(Number(value.toPrecision(6)));

// ---- The points, centred, and in a shuffled order so that no colour hides the others.

const axes = await Promise.all(data.axes.map(async (axis) => new Float32Array(await unpack(axis))));
const count = axes[0].length, is3d = axes.length === 3;
const rowOf = new Uint32Array(count);
for (let k = 0, state = 1; k < count; k++) {
  state = (state * 48271) % 2147483647;
  const other = state % (k + 1);
  rowOf[k] = rowOf[other];
  rowOf[other] = k;
}
const halves = axes.map((axis) => {
  const [low, high] = range(axis);
  for (let k = 0; k < count; k++) axis[k] -= (low + high) / 2;
  return (high - low) / 2 || 1;
});
const shuffled = (values) => {
  const result = new values.constructor(count);
  for (let k = 0; k < count; k++) result[k] = values[rowOf[k]];
  return result;
};
const [xs, ys, zs = new Float32Array(count)] = axes.map(shuffled);

// ---- Drawing

const home = { zoom: 1, x: 0, y: 0, yaw: is3d ? 0.5 : 0, pitch: is3d ? 0.35 : 0 };
let view = { ...home };
let colouring = { ...PLAIN, groups: new Uint8Array(count) }, hidden = new Uint8Array(256);
let image, depths, pointAt; // for each pixel: its colour, the depth of its point, and that point or -1

// The rows of the matrix that takes a point to the canvas's x and y, and to a depth from -1 (far) to 1.
function projection() {
  const { width, height } = canvas, reach = Math.hypot(...halves);
  const fit = is3d ? Math.min(width, height) / reach : 0.94 * Math.min(width / halves[0], height / halves[1]);
  const scale = (view.zoom * fit) / 2, depth = is3d ? 1 / reach : 0;
  const [a, b, c, d] = [Math.cos(view.yaw), Math.sin(view.yaw), Math.cos(view.pitch), Math.sin(view.pitch)];
  return [
    [scale * a, 0, scale * b, width / 2 + view.x],
    [-scale * b * d, -scale * c, scale * a * d, height / 2 + view.y],
    [-depth * b * c, depth * d, depth * a * c, 0],
  ];
}

const project = ([x, y, z = 0]) => projection().map(([a, b, c, d]) => a * x + b * y + c * z + d);

// Each colour as a pixel, in 16 shades from far to near. Far points are paler.
function pixelsOf(colours) {
  const bytes = colours.flatMap((colour) => Array.from({ length: 16 }, (_, shade) => {
    const haze = is3d ? Math.max(0, (10 - shade) * 0.06) : 0;
    const parts = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16) * (1 - haze) + 255 * haze);
    return [...parts, 255];
  }).flat());
  return new Uint32Array(Uint8Array.from(bytes).buffer);
}

function drawPoints(shown) {
  const { width, height } = canvas, pixels = new Uint32Array(image.data.buffer).fill(0);
  depths.fill(-2);
  pointAt.fill(-1);
  const [[xx, , xz, x0], [yx, yy, yz, y0], [zx, zy, zz]] = projection();
  const usual = Math.min(9, (300 / Math.sqrt(shown)) * view.zoom ** 0.7);
  const size = Math.max(1, Math.round(usual * devicePixelRatio)), middle = (size - 1) / 2;
  const disc = [];
  for (let y = 0; y < size; y++) {
    for (let x = 0; x < size; x++) if (Math.hypot(x - middle, y - middle) <= size / 2) disc.push(y * width + x);
  }
  const groups = colouring.groups, shades = (colouring.pixels ??= pixelsOf(colouring.colours));
  for (let k = 0; k < shown; k++) {
    const x = Math.floor(xx * xs[k] + xz * zs[k] + x0 - middle);
    const y = Math.floor(yx * xs[k] + yy * ys[k] + yz * zs[k] + y0 - middle);
    if (hidden[groups[k]] || x < 0 || y < 0 || x > width - size || y > height - size) continue;
    const depth = zx * xs[k] + zy * ys[k] + zz * zs[k], pixel = shades[16 * groups[k] + ((8 + 7.9 * depth) | 0)];
    for (let at = 0; at < disc.length; at++) {
      const place = y * width + x + disc[at];
      if (depth > depths[place]) (depths[place] = depth), (pixels[place] = pixel), (pointAt[place] = k);
    }
  }
  context.putImageData(image, 0, 0);
}

function drawLine([x0, y0], [x1, y1], colour) {
  context.strokeStyle = colour;
  context.stroke(new Path2D(`M${x0} ${y0}L${x1} ${y1}`));
}

// The edges of the box around a 3-D map, which show how it is turned.
function drawBox() {
  const corner = (bits) => project(halves.map((half, axis) => (bits & (1 << axis) ? half : -half)));
  context.globalCompositeOperation = "destination-over";
  for (let bits = 0; bits < 8; bits++) {
    for (const bit of [1, 2, 4]) if (!(bits & bit)) drawLine(corner(bits), corner(bits | bit), "#ccc");
  }
  context.globalCompositeOperation = "source-over";
}

// Each name goes on its group, or as near above or below as the names before it allow.
function drawNames() {
  const unit = devicePixelRatio, height = 17 * unit, taken = [];
  Object.assign(context, { font: `${12 * unit}px system-ui, sans-serif`, textAlign: "center", textBaseline: "middle" });
  for (const [group, row] of colouring.anchors) {
    const [x, y] = project(axes.map((axis) => axis[row])), name = colouring.names[group];
    const width = context.measureText(name).width + 8 * unit;
    const isFree = (at) => taken.every((t) => 2 * Math.abs(t.x - x) >= t.width + width || Math.abs(t.y - at) >= height);
    const at = [0, -1, 1, -2, 2, -3, 3].map((step) => y + step * 0.6 * height).find(isFree);
    if (hidden[group] || at === undefined) continue;
    taken.push({ x, y: at, width });
    const box = [x - width / 2, at - height / 2, width, height];
    Object.assign(context, { fillStyle: "#fffd", strokeStyle: colouring.colours[group] });
    context.fillRect(...box);
    context.strokeRect(...box);
    context.fillStyle = "black";
    context.fillText(name, x, at + unit);
  }
}

function draw(shown = count) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((x) => Math.round(x * devicePixelRatio) || 1);
  if (image?.width !== width || image.height !== height) {
    Object.assign(canvas, { width, height });
    image = new ImageData(width, height);
    [depths, pointAt] = [new Float32Array(width * height), new Int32Array(width * height)];
  }
  context.lineWidth = devicePixelRatio;
  drawPoints(shown);
  if (is3d) drawBox();
  if (colouring.anchors && element("names").checked) drawNames();
}

let frame, rest;
function drawMoving() {
  tip.hidden = true;
  cancelAnimationFrame(frame);
  clearTimeout(rest);
  frame = requestAnimationFrame(() => {
    draw(Math.min(count, MOST_WHILE_MOVING));
    if (count > MOST_WHILE_MOVING) rest = setTimeout(draw, 150);
  });
}

// ---- Colouring by a column

async function byLabels(column) {
  const groups = new Uint8Array(await unpack(column.groups)), sizes = column.names.map(() => 0);
  for (let k = 0; k < count; k++) sizes[groups[k]]++;
  const keys = column.names.map((name, group) => {
    const dot = make("i"), size = make("small", { textContent: sizes[group].toLocaleString() });
    dot.style.background = column.colours[group];
    const onclick = (event) => {
      if (event.detail === 2) hidden.fill(1)[group] = 0;
      else hidden[group] ^= 1;
      keys.forEach((key, k) => (key.ariaPressed = !hidden[k]));
      draw();
    };
    return make("button", { onclick, ariaPressed: true }, dot, name, size);
  });
  return { ...column, groups: shuffled(groups), legend: keys };
}

async function byValues(column) {
  const values = new Float32Array(await unpack(column.values)), [low, high] = range(values);
  const groups = new Uint8Array(count), steps = data.scale.length;
  for (let k = 0; k < count; k++) {
    const value = values[rowOf[k]];
    groups[k] = Number.isFinite(value) ? Math.round(((steps - 1) * (value - low)) / (high - low || 1)) : steps;
  }
  const bar = make("div", { className: "scale" });
  bar.style.background = `linear-gradient(to right, ${data.scale})`;
  const ends = make("div", { className: "ends" }, ...[low, high].map((end) => make("span", {}, rounded(end))));
  return { ...column, values, groups, colours: [...data.scale, data.grey], legend: [bar, ends] };
}

async function colour() {
  const chosen = element("column").value, column = data.columns[chosen];
  const next = column ? await (column.groups ? byLabels : byValues)(column) : { ...PLAIN, groups: new Uint8Array(count) };
  if (element("column").value !== chosen) return;
  colouring = next;
  hidden.fill(0);
  element("legend").replaceChildren(...(colouring.legend ?? []));
  draw();
}

// ---- Hovering

let descriptions, pointer;

async function unpackDescription({ name, codes, texts }) {
  return { name, codes: new Uint32Array(await unpack(codes)), texts: await new Response(await unpack(texts)).json() };
}

function nearestPoint(x, y) {
  const reach = Math.round(6 * devicePixelRatio);
  let best = -1, least = Infinity;
  for (let j = Math.max(y - reach, 0); j <= Math.min(y + reach, canvas.height - 1); j++) {
    for (let i = Math.max(x - reach, 0); i <= Math.min(x + reach, canvas.width - 1); i++) {
      const point = pointAt[j * canvas.width + i], distance = Math.hypot(i - x, j - y);
      if (point >= 0 && distance < least) [best, least] = [point, distance];
    }
  }
  return best;
}

async function hover() {
  const columns = await (descriptions ??= Promise.all(data.columns.filter((x) => x.texts).map(unpackDescription)));
  const point = pointer ? nearestPoint(...pointer.map((x) => Math.round(x * devicePixelRatio))) : -1;
  if ((tip.hidden = point < 0)) return;
  const row = rowOf[point], [x, y] = pointer;
  const lines = columns.map(({ name, codes, texts }) => `${name}: ${texts[codes[row]].slice(0, 300)}`);
  if (colouring.values && !colouring.texts) lines.push(`${colouring.name}: ${rounded(colouring.values[row])}`);
  tip.textContent = [`point ${row + 1}`, ...lines].join("\n");
  tip.style.left = `${Math.max(0, x + 14 + tip.offsetWidth > canvas.clientWidth ? x - 14 - tip.offsetWidth : x + 14)}px`;
  tip.style.top = `${Math.max(0, Math.min(y + 14, canvas.clientHeight - tip.offsetHeight))}px`;
}

// ---- Moving

// Zoom by a factor, while the place under the pointer stays still.
function zoom(factor, x, y) {
  factor = Math.min(Math.max(view.zoom * factor, 0.2), 1e4) / view.zoom;
  view.zoom *= factor;
  view.x += (factor - 1) * (view.x + canvas.width / 2 - x * devicePixelRatio);
  view.y += (factor - 1) * (view.y + canvas.height / 2 - y * devicePixelRatio);
}

const pressed = new Map(); // where each finger, or the mouse, was last
canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  pressed.set(event.pointerId, [event.offsetX, event.offsetY]);
};
canvas.onpointerup = canvas.onpointercancel = (event) => pressed.delete(event.pointerId);
canvas.onpointermove = (event) => {
  pointer = [event.offsetX, event.offsetY];
  const last = pressed.get(event.pointerId);
  if (!last) return hover();
  pressed.set(event.pointerId, pointer);
  const [dx, dy] = [pointer[0] - last[0], pointer[1] - last[1]];
  const other = [...pressed.values()].find((place) => place !== pointer);
  if (other) {
    const gap = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    zoom(gap(pointer) / gap(last), ...other);
  } else if (is3d && !event.shiftKey) {
    view.yaw += dx / 150;
    view.pitch += dy / 150;
  } else {
    view.x += dx * devicePixelRatio;
    view.y += dy * devicePixelRatio;
  }
  drawMoving();
};
canvas.onpointerleave = () => ((pointer = null), (tip.hidden = true));
canvas.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), event.offsetX, event.offsetY);
  drawMoving();
};
canvas.ondblclick = () => ((view = { ...home }), draw());

// ---- Starting

data.columns.forEach(({ name }, k) => element("column").add(new Option(name, k, false, name === data.first)));
element("help").textContent =
  `${is3d ? "Drag to turn, shift-drag to move" : "Drag to move"}, scroll to zoom, double-click to reset. ` +
  "Click a label to hide it, or double-click to show it alone.";
element("column").onchange = colour;
element("names").onchange = () => draw();
await colour();
addEventListener("resize", drawMoving);
