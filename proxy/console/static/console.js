// Submits forms without leaving the page on an error, and refreshes what is live.

const PENDING_POLL_MILLISECONDS = 1000;
const IDLE_POLL_MILLISECONDS = 3000;

function parseHtml(text) {
  return new DOMParser().parseFromString(text, "text/html");
}

function clearAlerts() {
  document.querySelectorAll("[role=alert]").forEach((alert) => alert.remove());
}

function createAlert(message) {
  return Object.assign(document.createElement("div"), {
    className: "notice bad",
    role: "alert",
    textContent: message,
  });
}

function showAlert(form, alert) {
  const field = form.elements.namedItem(alert.dataset.field ?? "");
  (field?.closest?.(".stack") ?? form).append(alert);
  alert.scrollIntoView({ block: "center" });
}

function getConfirmation(form) {
  const changedField = [...form.querySelectorAll("[data-confirm-change]")].find(
    (field) => !field.selectedOptions[0].defaultSelected,
  );
  return changedField?.dataset.confirmChange ?? form.dataset.confirm;
}

// A response is a redirect (204 with a location), a page with #result, or a page with an alert.
async function submitForm(form, submitter) {
  const fields = new FormData(form, submitter);
  const body = form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields);
  const headers = { "x-requested-with": "fetch" };
  form.ariaBusy = "true";
  const response = await fetch(form.action, { method: "POST", body, headers }).catch(() => null);
  if (response?.status === 204) {
    // The form stays busy until the next page has loaded, so that it cannot be submitted twice.
    location.assign(response.headers.get("location"));
    return;
  }
  const page = parseHtml((await response?.text().catch(() => "")) ?? "");
  form.ariaBusy = null;
  clearAlerts();
  const result = page.getElementById("result");
  if (response?.ok && result) {
    document.getElementById("result").replaceWith(result);
    result.scrollIntoView({ block: "nearest" });
  } else {
    const message = response ? `The request failed with status ${response.status}.` : "The request could not be sent.";
    showAlert(form, page.querySelector("[role=alert]") ?? createAlert(message));
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  // The setting `method` is a field of a form, and shadows its property.
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.ariaBusy) return;
  const confirmation = getConfirmation(form);
  if (!confirmation || confirm(confirmation)) submitForm(form, event.submitter);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  // The second click of a double click could reach the same button on the next page.
  if (event.detail > 1 && button.type === "submit") event.preventDefault();
  if (button.dataset.adds) {
    const template = document.getElementById(button.dataset.adds);
    template.before(template.content.cloneNode(true));
    template.previousElementSibling.querySelector("textarea").focus();
  }
  if ("removes" in button.dataset) {
    // The empty fields are still submitted, because the server matches rows by index.
    button.parentElement.querySelectorAll("textarea").forEach((field) => (field.value = ""));
    button.parentElement.hidden = true;
  }
});

function getClassButtons(field) {
  return [...document.getElementById(field.dataset.filters).querySelectorAll("button")];
}

function filterClasses(field) {
  const text = field.value.trim().toLowerCase();
  const buttons = getClassButtons(field);
  const matches = new Set(buttons.filter((button) => button.value.toLowerCase().includes(text)));
  for (const button of buttons) {
    button.hidden = matches.size > 0 && !matches.has(button);
    button.classList.toggle("selected", text !== "" && matches.size === 1 && matches.has(button));
  }
}

document.addEventListener("input", (event) => {
  const field = event.target;
  if (field.dataset.filters) filterClasses(field);
  if ("submits" in field.dataset) field.form.requestSubmit();
  if (field.form && "clearsResult" in field.form.dataset) {
    document.getElementById("result").replaceChildren();
  }
});

document.addEventListener("keydown", (event) => {
  const field = event.target;
  if (event.key !== "Enter" || event.isComposing || !field.form) return;
  if (event.repeat && !field.matches("textarea")) {
    event.preventDefault();
  } else if (field.matches("textarea") && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    field.form.requestSubmit();
  } else if (field.dataset.filters) {
    const button = getClassButtons(field).find((item) => item.classList.contains("selected"));
    if (!button) return;
    event.preventDefault();
    button.form.requestSubmit(button);
  }
});

// A child that has not changed stays, so that a click or a selection in it is not lost.
function replaceChangedChildren(element, update) {
  const children = [...element.children];
  const updatedChildren = [...update.children];
  updatedChildren.forEach((child, index) => {
    const current = children[index];
    if (!current) element.append(child);
    else if (!current.querySelector("[role=alert]") && !child.isEqualNode(current)) current.replaceWith(child);
  });
  children.slice(updatedChildren.length).forEach((child) => child.remove());
}

async function refreshLiveElement(element) {
  for (let page = document; page.querySelector("[data-live]"); ) {
    const isPending = page === document || page.querySelector("[data-pending]");
    const delay = isPending ? PENDING_POLL_MILLISECONDS : IDLE_POLL_MILLISECONDS;
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (document.hidden) continue;
    const response = await fetch(element.dataset.live).catch(() => null);
    if (!response || response.status >= 500) continue;
    page = parseHtml(await response.text());
    const update = page.getElementById(element.id);
    if (update) replaceChangedChildren(element, update);
  }
}

// A page that the browser restores from its cache would still have a busy form.
addEventListener("pageshow", (event) => event.persisted && location.reload());
document.querySelectorAll("[data-live]").forEach(refreshLiveElement);
document.querySelector("[data-filters]")?.select();
const nextSearchLink = document.querySelector("[data-follows]");
if (nextSearchLink) location.replace(nextSearchLink.href);
