"""The TensorBoard plugin, which is registered through an entry point.

Every TensorBoard process in the environment imports this module, so matplotlib is imported only
when the tab is opened.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.plugins import base_plugin
from werkzeug import Request

from ...utils.validation import LFMMIError
from .events import PLUGIN_NAME
from .log_reader import LogReader

_MAX_STEPS_PER_TAG = 50  # TensorBoard's default would limit the slider to ten steps.
_ASSET_MIME_TYPES = {
    "tensorboard_tab/tab.js": "text/javascript",
    "page.js": "text/javascript",
    "page.css": "text/css",
}


class TabPluginLoader(base_plugin.TBLoader):
    def fix_flags(self, flags: Any) -> None:
        flags.samples_per_plugin = {PLUGIN_NAME: _MAX_STEPS_PER_TAG} | dict(
            flags.samples_per_plugin or {}
        )

    def load(self, context: Any) -> "TabPlugin":
        return TabPlugin(context)


class TabPlugin(base_plugin.TBPlugin):
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab anyway once a run has this plugin's records.

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/tensorboard_tab/tab.js", tab_name="LF-MMI", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        routes = {name: partial(_serve_asset, name) for name in _ASSET_MIME_TYPES}
        routes |= {
            name: partial(self._handle_request, name) for name in ("stamp", "page", "utterance")
        }
        return {f"/{name}": Request.application(route) for name, route in routes.items()}

    def _handle_request(self, endpoint: str, request: Request) -> Any:
        from .content import TabContent

        content = TabContent(
            LogReader(self._provider, plugin_util.experiment_id(request.environ)), request.args
        )
        response: dict[str, Any] = {"stamp": content.compute_fingerprint()}
        try:
            if endpoint == "page":
                response["html"] = content.render_page()
            elif endpoint == "utterance":
                response |= content.render_utterance(
                    request.args["name"], request.args.get("step", type=int)
                )
        except LFMMIError as error:
            return Respond(request, str(error), "text/plain", code=400)
        return Respond(request, response, "application/json")


def _serve_asset(name: str, request: Request) -> Any:
    from ..page import read_asset

    return Respond(request, read_asset(name), _ASSET_MIME_TYPES[name])
