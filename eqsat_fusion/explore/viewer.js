// Pans, zooms, searches and steps through pages that are already laid out.
// Text from a model only ever goes into textContent.
"use strict";

const SMALLEST_LEGIBLE = 0.7;

function startViewer(root) {
  const part = (name) => root.querySelector("." + name);
  const { steps, names, homes, centre, isMarked, isWhole } = JSON.parse(part("data").textContent);
  const pages = root.querySelectorAll("template");
  const stage = part("stage");
  const view = { x: 0, y: 0, scale: 1 };
  let svg = null, shownPage = -1, step = steps.length - 1;
  let current = isMarked ? String(centre) : null, matches = [], matchIndex = 0;

  function place() {
    svg.style.transform = `translate(${view.x}px, ${view.y}px) scale(${view.scale})`;
  }

  function zoom(factor, x = stage.clientWidth / 2, y = stage.clientHeight / 2) {
    const scale = Math.min(6, Math.max(0.05, view.scale * factor));
    view.x = x - ((x - view.x) * scale) / view.scale;
    view.y = y - ((y - view.y) * scale) / view.scale;
    view.scale = scale;
    place();
  }

  function fit() {
    const width = svg.width.baseVal.value, height = svg.height.baseVal.value;
    view.scale = Math.min(1.2, stage.clientWidth / width, stage.clientHeight / height) || 1;
    view.x = (stage.clientWidth - width * view.scale) / 2;
    view.y = (stage.clientHeight - height * view.scale) / 2;
    place();
  }

  // Brings a box to the middle, as far as that leaves no side of the stage needlessly empty.
  function bringToMiddle(key) {
    const box = svg.querySelector(`[data-key="${key}"]`).getBoundingClientRect();
    const all = svg.getBoundingClientRect();
    const offset = (middle, length, room) =>
      length <= room ? (room - length) / 2 : Math.min(0, Math.max(room - length, room / 2 - middle));
    view.x = offset(box.left + box.width / 2 - all.left, all.width, stage.clientWidth);
    view.y = offset(box.top + box.height / 2 - all.top, all.height, stage.clientHeight);
    place();
  }

  function open(key) {
    if (homes[key] !== shownPage && !svg?.querySelector(`[data-key="${key}"]:not(.beyond)`)) {
      svg?.remove();
      shownPage = homes[key];
      svg = pages[shownPage].content.firstElementChild.cloneNode(true);
      stage.prepend(svg);
    }
    fit();
    if (view.scale < SMALLEST_LEGIBLE) {
      zoom(0.9 / view.scale);
      bringToMiddle(key);
    }
    paint();
  }

  function paint() {
    const isLast = step === steps.length - 1;
    for (const element of svg.querySelectorAll("[data-born]")) {
      const born = Number(element.dataset.born);
      element.classList.toggle("later", born > step);
      element.classList.toggle("fresh", born === step && !isLast);
    }
    const found = new Set(matches);
    for (const box of svg.querySelectorAll(".box")) {
      box.classList.toggle("match", found.has(box.dataset.key));
      box.classList.toggle("current", box.dataset.key === current);
    }
  }

  function select(element) {
    const box = element?.closest(".box");
    current = box?.dataset.key ?? null;
    const titles = [box, element?.closest(".item")].map((e) => e?.querySelector(":scope > title"));
    part("details").textContent = titles.filter(Boolean).map((t) => t.textContent).join("\n\n");
    paint();
  }

  function goTo(key) {
    open(key);
    select(svg.querySelector(`[data-key="${key}"]`));
  }

  function showStep(number) {
    step = Math.min(steps.length - 1, Math.max(0, number));
    part("slider").value = step;
    const [summary, rules] = steps[step];
    part("summary").textContent = summary;
    const chips = Object.entries(rules).map(([rule, count]) => {
      const chip = document.createElement("span");
      chip.textContent = `${rule} × ${count}`;
      return chip;
    });
    part("rules").replaceChildren(...chips);
    paint();
  }

  function search() {
    const query = part("search").value.trim().toLowerCase();
    // A whole name goes before a part of one, and a box's own name before its others.
    const rank = (key) => {
      const index = names[key].findIndex((name) => name.toLowerCase() === query);
      return index < 0 ? 1e9 : index;
    };
    const has = (key) => query && names[key].some((name) => name.toLowerCase().includes(query));
    matches = Object.keys(names).filter(has).sort((a, b) => rank(a) - rank(b));
    showMatch(0);
  }

  function showMatch(index) {
    if (matches.length) {
      matchIndex = (index + matches.length) % matches.length;
      part("count").textContent = `${matchIndex + 1} of ${matches.length}`;
      goTo(matches[matchIndex]);
    } else {
      const none = isWhole ? "no match" : "no match in the part that is drawn";
      part("count").textContent = part("search").value.trim() ? none : "";
      select(null);
    }
  }

  function click(element) {
    const key = element.closest(".box.beyond")?.dataset.key;
    if (key in homes) return goTo(key);
    select(element);
    if (key) part("details").append("\n\nThis is past the part that is drawn; pass its name as around=.");
  }

  stage.addEventListener("pointerdown", (down) => {
    if (down.button !== 0 || down.target.closest(".details")) return;
    const from = { ...view };
    let hasMoved = false;
    stage.setPointerCapture(down.pointerId);
    stage.onpointermove = (move) => {
      const dx = move.clientX - down.clientX, dy = move.clientY - down.clientY;
      hasMoved ||= Math.hypot(dx, dy) > 3;
      Object.assign(view, { x: from.x + dx, y: from.y + dy });
      place();
    };
    stage.onpointerup = stage.onpointercancel = () => {
      stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
      if (!hasMoved) click(down.target);
    };
  });
  stage.addEventListener("wheel", (event) => {
    if (event.target.closest(".details")) return;
    event.preventDefault();
    const frame = stage.getBoundingClientRect();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(Math.exp(-pixels / 500), event.clientX - frame.left, event.clientY - frame.top);
  }, { passive: false });
  part("zoom-in").onclick = () => zoom(1.3);
  part("zoom-out").onclick = () => zoom(1 / 1.3);
  part("fit").onclick = fit;
  part("search").oninput = search;
  part("search").onkeydown = (event) => {
    if (event.key === "Enter") showMatch(matchIndex + (event.shiftKey ? -1 : 1));
  };

  open(centre);
  if (steps.length) {
    part("slider").oninput = () => showStep(Number(part("slider").value));
    part("back").onclick = () => showStep(step - 1);
    part("forward").onclick = () => showStep(step + 1);
    showStep(step);
  }
  // A notebook may start a view before it has a size, as in a cell that is scrolled away.
  let hadSize = stage.clientWidth > 0;
  new ResizeObserver(() => {
    if (!hadSize && stage.clientWidth > 0) open(current ?? centre);
    hadSize = stage.clientWidth > 0;
  }).observe(stage);
}

document.querySelectorAll(".viewer").forEach(startViewer);
