// Signs in and out.

import { ask, keepFresh, report, stopUpdates } from "./updates.js";

const $ = (selector) => document.querySelector(selector);
// Set from a sign-out until the gateway has heard of it, so that the next visit finishes it.
const LEAVING = "uniorch-leaving";
let signedIn = false;

// Empties the page at once. Loading it again then drops whatever the scripts still hold.
function leave() {
  signedIn = false;
  stopUpdates();
  $("main").replaceChildren();
  $("#account").hidden = true;
}

async function signOut() {
  localStorage.setItem(LEAVING, "yes");
  leave();
  try {
    await ask("session", { method: "DELETE" });
    localStorage.removeItem(LEAVING);
    location.reload();
  } catch {
    report("sign-in", "You are not signed out yet, since the gateway does not answer. This page keeps trying, also on your next visit.");
    setTimeout(signOut, 1000);
  }
}

// Calls `start` once the visitor is signed in.
export function signIn(start) {
  function enter() {
    signedIn = true;
    $("#sign-in").hidden = true;
    $("main").hidden = $("#account").hidden = false;
    keepFresh(5, async () => {
      const who = await ask("session");
      $("#who").textContent = `${who.user} · ${who.team} · ${who.role}`;
      report("config", who.config_problem && `The gateway keeps its earlier filters. ${who.config_problem}`);
    }, { always: true });
    start();
  }

  $("#sign-out").addEventListener("click", signOut);
  addEventListener("unauthorized", () => {
    if (!signedIn) return;
    leave();
    location.reload();
  });
  $("#sign-in").addEventListener("submit", async (event) => {
    event.preventDefault();
    const token = $("#token").value.trim().replace(/[^!-~]/g, "?");  // A header takes nothing else.
    $("#token").value = "";
    try {
      await ask("session", { method: "POST", headers: { Authorization: `Bearer ${token}` } });
      report("sign-in");
      enter();
    } catch (error) {
      report("sign-in", { 401: "That token is wrong or revoked.", 403: "That token is an agent's; use a person's." }[error.status] ?? error.message);
    }
  });

  if (localStorage.getItem(LEAVING)) signOut();
  else {
    ask("session").then(enter, (error) => {
      if (error.status !== 401) report("sign-in", error.message);
      $("#sign-in").hidden = false;
      $("#token").focus();
    });
  }
}
