// The page works without this. It keeps busy jobs up to date, and adds keys for labeling.

const POLL_MS = 1000;
const live = () => [...document.querySelectorAll("[data-live]")];

// Only the live parts are replaced, so that typing and focus elsewhere are left alone.
async function refresh() {
  try {
    const response = await fetch(location.href);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    document.getElementById("offline").hidden = true;
    for (const part of live()) {
      const update = fresh.getElementById(part.id);
      if (update?.dataset.live !== part.dataset.live) return location.reload();
      if (!part.contains(document.activeElement)) part.replaceChildren(...update.childNodes);
    }
  } catch {
    document.getElementById("offline").hidden = false;
  }
  setTimeout(refresh, POLL_MS);
}
if (live().length) setTimeout(refresh, POLL_MS);

// The server refuses a larger upload by closing the connection, which a browser explains badly.
for (const input of document.querySelectorAll("[data-most-bytes]")) {
  input.addEventListener("change", () => {
    const bytes = [...input.files].reduce((sum, file) => sum + file.size, 0);
    input.setCustomValidity(bytes > input.dataset.mostBytes ? "That is over the limit. Choose fewer, or their folder." : "");
  });
}

const boxes = [...document.querySelectorAll("input[name=image]")];

document.getElementById("tick-all")?.addEventListener("click", () => {
  const ticks = boxes.some((box) => !box.checked);
  for (const box of boxes) box.checked = ticks;
});

document.addEventListener("keydown", (event) => {
  if (!boxes.length || event.target.matches("input[type=text], select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const place = boxes.indexOf(event.target);
  const columns = getComputedStyle(document.querySelector(".cards")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (event.key === "Enter" && place >= 0) {
    event.preventDefault();
    document.querySelector("[name=new_label]").focus();
  }
  if (step && (place >= 0 || step === 1)) {
    event.preventDefault();
    boxes[place + step]?.focus();
  }
  [...document.querySelectorAll("[data-key]")].find((button) => button.dataset.key === event.key.toLowerCase())?.click();
});

// After a label is given, the page comes back at the same image.
document.getElementById("images")?.addEventListener("submit", () => {
  sessionStorage.place = JSON.stringify([location.href, boxes.findLastIndex((box) => box.checked), scrollY]);
});
const [address, lastTicked, scrolled] = JSON.parse(sessionStorage.place ?? "[]");
if (address === location.href) {
  boxes[lastTicked]?.focus({ preventScroll: true });
  scrollTo(0, scrolled);
}
delete sessionStorage.place;
