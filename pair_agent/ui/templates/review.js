// The rating desk. Its sheet lives in the browser's IndexedDB, as a list of turns: {row, prefix, reply}.
// A turn is left only once its rating is stored, and rating needs no server. Gradio provides `element`.

const FORMAT_VERSION = 1;
const PAUSE_MS = 1000; // This is longer than the slowest double click, and too short to read a turn in.
const part = (name) => element.querySelector("." + name);
const marks = [...element.querySelectorAll("[data-rating]")];
const isRated = (turn) => turn.row.rating !== null;
let turns = [];
let position = 0;
let pause = null;

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("pair-review", FORMAT_VERSION);
  request.onupgradeneeded = () => request.result.createObjectStore("sheet");
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

// Each change starts from what is stored, in one transaction, so two tabs never undo each other's ratings.
async function stored(change) {
  try {
    const transaction = (await database).transaction("sheet", "readwrite");
    const store = transaction.objectStore("sheet");
    const read = store.get("turns");
    return await new Promise((resolve, reject) => {
      transaction.onabort = () => reject(transaction.error);
      read.onsuccess = () => {
        let result = read.result ?? [];
        if (change) store.put((result = change(result)), "turns");
        transaction.oncomplete = () => resolve(result);
      };
    });
  } catch (error) {
    part("count").textContent = `This browser could not keep the sheet: ${error?.name}`;
    throw error;
  }
}

function showButtons() {
  const turn = turns[position];
  const enable = (button, enabled) => button.setAttribute("aria-disabled", !enabled);
  for (const button of marks) {
    enable(button, turn && !pause);
    button.setAttribute("aria-pressed", turn?.row.rating === Number(button.dataset.rating));
  }
  enable(part("back"), position > 0);
  enable(part("skip"), turn && !pause);
  enable(part("remove"), turn && isRated(turn));
  enable(part("clear"), turns.length);
}

function show(at) {
  position = at;
  const turn = turns[at];
  const bubbles = (turn?.prefix ?? []).map(([role, text]) => {
    const bubble = document.createElement("div");
    bubble.className = `pair-message pair-text pair-${role}`;
    bubble.dir = "auto";
    bubble.textContent = role === "user" || role === "agent" ? text : `${role}: ${text}`;
    return bubble;
  });
  part("messages").replaceChildren(...bubbles);
  if (turn) {
    part("place").textContent = `Turn ${at + 1} of ${turns.length}` + (isRated(turn) ? `, rated ${turn.row.rating}` : "");
    part("reply").textContent = turn.reply.map(([, text]) => text).join("\n") || "(empty)";
  } else {
    part("place").textContent = turns.length ? "That was the last turn" : "No turns yet";
    part("reply").textContent = turns.length ? "Download the sheet, or pick more turns." : "Pick turns, or open a sheet.";
  }
  part("question").style.visibility = turn ? "" : "hidden";
  part("count").textContent = `${turns.filter(isRated).length} rated and kept`;
  part("prefix").scrollTop = part("reply").scrollTop = 0;
  showButtons();
}

function showFirstUnrated(sheet) {
  turns = sheet;
  const at = turns.findIndex((turn) => !isRated(turn));
  show(at < 0 ? turns.length : at);
}

function startPause() {
  clearTimeout(pause);
  pause = setTimeout(() => {
    pause = null;
    showButtons();
  }, PAUSE_MS);
  showButtons();
}

async function rate(rating) {
  const turn = turns[position];
  const isThis = (other) => other.row.id === turn.row.id;
  if (rating) startPause();
  turns = await stored((sheet) => {
    if (!sheet.some(isThis)) sheet.unshift(turn); // Another tab has picked other turns.
    sheet.find(isThis).row.rating = rating;
    return sheet;
  });
  if (rating) startPause();
  show(turns.findIndex(isThis) + (rating ? 1 : 0));
}

function onClick(button, act) {
  button.onclick = () => button.getAttribute("aria-disabled") === "false" && act();
}

for (const button of marks) onClick(button, () => rate(Number(button.dataset.rating)));
onClick(part("remove"), () => rate(null));
onClick(part("back"), () => show(position - 1));
onClick(part("skip"), () => {
  startPause();
  show(position + 1);
});
onClick(part("clear"), async () => {
  if (confirm("Erase this browser's turns and ratings?")) showFirstUnrated(await stored(() => []));
});
stored().then(showFirstUnrated);

// review_tab.py calls these.
window.pairReview = {
  sheet: async () => JSON.stringify((await stored()).map((turn) => turn.row)),

  // New turns take the place of the unrated ones. No rating is lost, or replaced without asking.
  async add(added) {
    const ratingsOf = (sheet) => new Map(sheet.filter(isRated).map(({ row }) => [row.id, row.rating]));
    const before = ratingsOf(await stored());
    const differing = [...ratingsOf(added)].filter(([id, rating]) => (before.get(id) ?? rating) !== rating).length;
    const replace = differing && confirm(`The sheet differs from this browser in ${differing} of its ratings. Use the sheet's?`);
    const sheet = await stored((old) => {
      const kept = ratingsOf(old);
      for (const { row } of added) row.rating = (replace ? row.rating : null) ?? kept.get(row.id) ?? row.rating;
      const ids = new Set(added.map(({ row }) => row.id));
      return [...old.filter((turn) => isRated(turn) && !ids.has(turn.row.id)), ...added];
    });
    startPause();
    showFirstUnrated(sheet);
    element.scrollIntoView({ block: "nearest" });
  },

  save({ name, base64 }) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([Uint8Array.from(atob(base64), (each) => each.charCodeAt(0))]));
    link.download = name;
    link.click();
  },
};
