// Keeps JSON values across reloads. When the browser's storage is full, the oldest entries make room.

const PREFIX = "partita:";
// Browsers allow about 5 million characters in all. A larger value would push most others out, so it lasts only until a reload.
const LARGEST_CHARACTERS = 2_000_000;

function jsonStorage(storage) {
  const unsaved = new Map();
  const entry = (name) => JSON.parse(storage.getItem(name));

  function saved(name, text) {
    try {
      storage.setItem(name, text);
      return true;
    } catch {
      const names = Object.keys(storage).filter((each) => each.startsWith(PREFIX));
      const [oldest] = names.map((each) => [entry(each).at, each]).sort(([a], [b]) => a - b);
      if (!oldest) return false;
      storage.removeItem(oldest[1]);
      return saved(name, text);
    }
  }

  return {
    get: (key) => unsaved.get(key) ?? entry(PREFIX + key)?.value,
    forget(key) {
      unsaved.delete(key);
      storage.removeItem(PREFIX + key);
    },
    set(key, value) {
      const text = JSON.stringify({ at: Date.now(), value });
      this.forget(key);
      if (text.length > LARGEST_CHARACTERS || !saved(PREFIX + key, text)) unsaved.set(key, value);
    },
  };
}

export const tabStorage = jsonStorage(sessionStorage);
export const browserStorage = jsonStorage(localStorage);
