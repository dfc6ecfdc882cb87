"""Headless Chromium, kept off the network."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.needs import need
from tests.support.commands import wait_for

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server --hide-scrollbars""".split()  # noqa: SIM905


class Browser(webdriver.Chrome):
    def one(self, selector):
        return wait_for(lambda: self.find_elements(By.CSS_SELECTOR, selector), 60)[0]

    def texts(self, selector):
        return self.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def shows(self, selector, text, seconds=60):
        wait_for(lambda: text in " ".join(self.texts(selector)), seconds)

    def is_on_screen(self, selector):
        """And under nothing else."""
        script = """const { left, top, height } = arguments[0].getBoundingClientRect();
            return arguments[0].contains(document.elementFromPoint(left + 8, top + height / 2))"""
        return self.execute_script(script, self.one(selector))

    def press(self, *keys):
        webdriver.ActionChains(self).send_keys(*keys).perform()

    def sign_in(self, url, token):
        self.get(url)
        wait_for(lambda: self.switch_to.active_element.get_attribute("id") == "token", 60)
        self.press(token, Keys.ENTER)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def overflows(self):
        return self.execute_script("return document.documentElement.scrollWidth > innerWidth")

    def errors(self):
        """Script errors and breaches of the content security policy. Being asked to sign in is neither."""
        return [each["message"] for each in self.get_log("browser") if "status of 401" not in each["message"]]


@contextmanager
def chromium():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    need(program and driver, "needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (*FLAGS, offline, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser
