"""A headless Chromium, and a tab that operates the console."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def open_browser_context():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=_OFFLINE_FLAGS
        ).new_context()


class ConsoleTab:
    """Records script errors, policy violations and requests outside `base_url` in `errors`."""

    def __init__(self, context, base_url):
        self.page, self.base_url = context.new_page(), base_url
        self.main = self.page.locator("main")
        self.errors, self.confirmations, self.accepts_confirmations = [], [], True
        self.page.on("dialog", self._handle_dialog)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", self._check_console_message)
        self.page.on("response", self._check_response)

    def open_path(self, path):
        return self.page.goto(self.base_url + path)

    def open_task(self, task, subpath=""):
        return self.open_path(f"/console/tasks/{task.name}{subpath}")

    def click_button(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def click_and_navigate(self, name):
        button, link = (
            self.page.get_by_role(role, name=name, exact=True) for role in ("button", "link")
        )
        with self.page.expect_navigation():
            button.or_(link).first.click()

    def press_and_navigate(self, key):
        with self.page.expect_navigation():
            self.page.keyboard.press(key)

    def fill_field(self, label, text):
        self.page.get_by_label(label, exact=True).fill(text)

    def expect_text(self, text, selector="main"):
        expect(self.page.locator(selector).first).to_contain_text(text)

    def expect_alert(self, text):
        self.expect_text(text, "[role=alert]")

    def _handle_dialog(self, dialog):
        (self.confirmations if dialog.type == "confirm" else self.errors).append(dialog.message)
        dialog.accept() if self.accepts_confirmations else dialog.dismiss()

    def _check_console_message(self, message):
        if "Content Security" in message.text:
            self.errors.append(message.text)

    def _check_response(self, response):
        if not response.url.startswith(f"{self.base_url}/") or response.status in (404, 500):
            self.errors.append((response.status, response.url))
