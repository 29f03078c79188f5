// Panning and zooming, by mouse, wheel, touch and keys.

const canvas = byId("canvas");
const READABLE = 0.8,
  MARGIN = 10;
const camera = { x: 0, y: 0, scale: 1, dragged: false };

function moveCamera(x, y, scale = camera.scale) {
  Object.assign(camera, { x, y, scale });
  scene.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
}

/** The scale at which everything shows. The buttons take a strip at the bottom. */
const wholeScale = () => Math.min((canvas.clientWidth - MARGIN) / root.width, (canvas.clientHeight - 44) / root.height);

function fit() {
  const scale = Math.max(0.002, Math.min(1.25, wholeScale()));
  moveCamera(
    (canvas.clientWidth - root.width * scale) / 2,
    (canvas.clientHeight - 40 - root.height * scale) / 2,
    scale,
  );
}

function zoom(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
  const scale = Math.min(6, Math.max(Math.min(0.2, wholeScale() / 2), camera.scale * factor)),
    change = scale / camera.scale;
  moveCamera(x - (x - camera.x) * change, y - (y - camera.y) * change, scale);
}

/** Pan as little as shows an item. Of one that is too large, its top left corner shows. */
function bringIntoView(item, scale = camera.scale) {
  zoom(scale / camera.scale, camera.x + item.left * camera.scale, camera.y + item.top * camera.scale);
  const shift = (offset, start, size, room) =>
    Math.max(MARGIN - start * camera.scale, Math.min(offset, room - MARGIN - (start + size) * camera.scale));
  moveCamera(
    shift(camera.x, item.left, item.width, canvas.clientWidth),
    shift(camera.y, item.top, item.height, canvas.clientHeight - 36),
  );
}

const pointers = new Map();
const local = (event) => {
  const frame = canvas.getBoundingClientRect();
  return [event.clientX - frame.left, event.clientY - frame.top];
};
canvas.addEventListener("pointerdown", (event) => {
  if (event.button) return;
  pointers.set(event.pointerId, local(event));
  camera.dragged = pointers.size > 1;
});
canvas.addEventListener("pointermove", (event) => {
  if (!pointers.has(event.pointerId)) return;
  const [x, y] = local(event),
    [oldX, oldY] = pointers.get(event.pointerId);
  if (!camera.dragged && Math.hypot(x - oldX, y - oldY) < 5) return; // A click may tremble.
  camera.dragged = true;
  canvas.setPointerCapture(event.pointerId);
  const other = [...pointers].find(([id]) => id !== event.pointerId)?.[1];
  if (other)
    zoom(Math.hypot(x - other[0], y - other[1]) / (Math.hypot(oldX - other[0], oldY - other[1]) || 1), ...other);
  else moveCamera(camera.x + x - oldX, camera.y + y - oldY);
  pointers.set(event.pointerId, [x, y]);
});
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, (event) => pointers.delete(event.pointerId));
canvas.addEventListener(
  "wheel",
  (event) => {
    // In a notebook the wheel scrolls the page, until the drawing has been clicked.
    if (window.parent !== window && !document.hasFocus() && !event.ctrlKey) return;
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : event.ctrlKey ? 0.01 : 0.002)), ...local(event));
  },
  { passive: false },
);
