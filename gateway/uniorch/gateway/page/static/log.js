// The end of a job's log. It follows the newest line, and holds still while the reader has scrolled up or selects text.

import { faint, h, plural } from "./dom.js";
import { names, withLinks } from "./names.js";

const section = document.querySelector("#log"), pane = section.querySelector(".log"), hint = section.querySelector(".unseen");
const isAtEnd = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
const isSelected = () => !getSelection().isCollapsed && pane.contains(getSelection().anchorNode);

export class Log {
  after = 0;
  #waiting = [];
  #keep = Infinity;
  #state = "";
  #id;

  constructor(id) {
    this.#id = id;
    pane.replaceChildren();
    hint.textContent = "";
    section.hidden = !id;
    section.querySelector("a").href = `api/whole-log?id=${encodeURIComponent(id)}`;
    pane.onscroll = () => this.#draw();
  }

  add({ lines, keep, after, skipped }) {
    if (skipped) this.#waiting.push(["", "… earlier lines are in the whole log"]);
    for (const [node, text, isState] of lines) {
      if (!isState || text !== this.#state) this.#waiting.push([node, isState ? withLinks(text, "log", (id) => id !== this.#id) : text]);
      if (isState) this.#state = text;
    }
    this.after = after;
    this.#keep = keep + 1;
    this.#waiting = this.#waiting.slice(-this.#keep);
    this.#draw();
  }

  // A line may tell of a job before the list has its name.
  rename() {
    for (const link of pane.querySelectorAll("a")) {
      const name = names.get(link.hash.slice(1));
      if (name && name !== link.textContent) link.firstChild.textContent = name;
    }
  }

  #draw() {
    if (this.#waiting.length && isAtEnd() && !isSelected()) {
      pane.append(...this.#waiting.splice(0).map(([node, text]) => h("div", {}, node && faint(`[${node}] `), text)));
      while (pane.childElementCount > this.#keep) pane.firstChild.remove();
      pane.scrollTop = pane.scrollHeight;
    }
    const { length } = this.#waiting;
    hint.textContent = length ? `${length < this.#keep ? plural(length, "new line") : "many new lines"}; scroll to the end to follow` : "";
  }
}
