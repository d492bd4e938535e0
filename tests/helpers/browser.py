"""A TensorBoard server and a headless Chromium, for the tests and benchmark of the LF-MMI tab."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.support.ui import Select, WebDriverWait

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
DISABLED_FEATURES = "background-networking", "component-update", "sync", "quic", "gpu"


@contextmanager
def serve_tensorboard(logdir, *options):
    """Run the `tensorboard` command on a free port, and yield its URL."""
    command = [Path(sys.executable).with_name("tensorboard"), "--logdir", logdir, "--port", "0"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://localhost:\d+/", line) for line in process.stderr)
            yield next(filter(None, lines))[0]
        finally:
            process.terminate()


class Browser:
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = CHROMIUM
        flags = ["headless", "no-first-run", "window-size=1500,1250"]
        flags += [f"disable-{name}" for name in DISABLED_FEATURES] + ["no-sandbox"] * (
            os.geteuid() == 0
        )
        for flag in flags:
            options.add_argument(f"--{flag}")
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(DRIVER))

    def wait_until(self, condition):
        wait = WebDriverWait(self.driver, 60, 0.02, [StaleElementReferenceException])
        return wait.until(lambda _: condition())

    def find_element(self, selector):
        """Wait for an element that matches the CSS `selector`, and return the first match."""
        return self.wait_until(lambda: self.driver.find_element("css selector", selector))

    def get_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(x => x.textContent)"
        return self.driver.execute_script(script, selector)

    def open_tab(self, url):
        self.driver.get(f"{url}#lfmmi")
        self.driver.switch_to.frame(self.find_element("iframe[src*='name=lfmmi']"))

    def select_option(self, menu_name, value):
        """Select `value` in the drop-down `menu_name`, and wait for the page to update."""
        self.wait_until(lambda: value in self.get_texts(f"[name={menu_name}] option"))
        self.wait_until(
            lambda: not Select(self.find_element(f"[name={menu_name}]")).select_by_value(value)
        )
        self.wait_until(lambda: self.get_texts(f"[name={menu_name}] [selected]") == [value])

    def click_element(self, selector):
        self.wait_until(lambda: not self.find_element(selector).click())

    def read_tooltip(self, selector):
        """Hover over the element that matches `selector`, and return the tooltip's text."""

        def hover_element():
            element = self.find_element(selector)
            self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
            webdriver.ActionChains(self.driver, duration=0).move_to_element(element).perform()
            return self.find_element("#tip").text

        return self.wait_until(hover_element)
