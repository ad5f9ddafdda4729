"use strict";
// Text only ever goes in through textContent.
const groups = JSON.parse(document.getElementById("groups").textContent);
const filters = document.getElementById("filters");
const list = document.getElementById("episodes");
const more = document.getElementById("more");
const PAGE = 20;

function add(parent, tag, className, text) {
  const element = parent.appendChild(document.createElement(tag));
  element.className = className;
  element.textContent = text ?? "";
  return element;
}

function within(value, name) {
  const [low, high] = [filters.elements[name + "-from"].value, filters.elements[name + "-to"].value];
  if (low === "" && high === "") return true;
  return value !== null && (low === "" || value >= Number(low)) && (high === "" || value <= Number(high));
}

function matching(group) {
  const { run, outcome, words } = filters.elements;
  if ((run.value && run.value !== group.run) || !within(group.step, "step")) return [];
  const wanted = words.value.toLowerCase();
  return group.episodes.filter(
    (episode) =>
      (!outcome.value || episode.outcome === outcome.value) &&
      within(episode.reward, "reward") &&
      [...group.shared, ...episode.messages].some(([, text]) => text.toLowerCase().includes(wanted)),
  );
}

function addMessages(parent, messages) {
  for (const [role, text] of messages) {
    const row = add(parent, "div", "message");
    add(row, "span", "role", role);
    add(row, "pre", "", text);
  }
}

function addGroup(group, episodes) {
  const details = add(list, "details", "group");
  const summary = add(details, "summary", "");
  add(summary, "span", "figures", group.title);
  add(summary, "span", "prompt", group.shared.findLast(([role]) => role === "user")?.[1].slice(0, 200));
  addMessages(details, group.shared);
  for (const episode of episodes) {
    const box = add(details, "div", "episode " + episode.tone);
    add(box, "div", "figures", episode.title);
    addMessages(box, episode.messages);
  }
}

let limit = PAGE;

function show(from) {
  const found = groups.map((group) => [group, matching(group)]).filter(([, episodes]) => episodes.length);
  if (!from) list.replaceChildren();
  limit = from + PAGE;
  for (const [group, episodes] of found.slice(from, limit)) addGroup(group, episodes);
  const count = found.reduce((sum, [, episodes]) => sum + episodes.length, 0);
  document.getElementById("count").textContent = `${count} episodes in ${found.length} groups`;
  more.hidden = found.length <= limit;
}

filters.addEventListener("input", () => show(0));
filters.addEventListener("submit", (event) => event.preventDefault());
more.addEventListener("click", () => show(limit));
show(0);
