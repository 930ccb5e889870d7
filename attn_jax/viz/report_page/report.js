// Pointing at a chart gives the value of the nearest point of any of its curves.
const tip = document.getElementById("pointed");
const ring = document.createElementNS("http://www.w3.org/2000/svg", "circle");
ring.setAttribute("class", "ring");
ring.setAttribute("r", 4);

function nearest(chart, at) {
  let best = null;
  for (const curve of chart.querySelectorAll("[data-values]")) {
    const values = curve.dataset.values.split("|");
    [...curve.querySelector("polyline").points].forEach((point, n) => {
      const distance = Math.hypot(point.x - at.x, point.y - at.y);
      if (!best || distance < best.distance) best = { distance, point, name: curve.dataset.name, value: values[n] };
    });
  }
  return best;
}

function point(event) {
  const chart = event.target.closest?.(".chart");
  const at = chart && new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  const found = chart && nearest(chart, at);
  tip.hidden = !found;
  if (!found) return ring.remove();
  tip.textContent = `${found.name}: ${found.value}`;
  ring.setAttribute("cx", found.point.x);
  ring.setAttribute("cy", found.point.y);
  chart.append(ring);
  const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, room))}px`;
  tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 12)}px`;
}

for (const name of ["pointermove", "pointerdown", "scroll"]) addEventListener(name, point);
