"""A matplotlib figure that renders to PNG, or to SVG with tooltips.

Figures are drawn without pyplot and with fixed margins, so they need no layout pass. User text
goes through `build_text_kwargs`, and is never parsed as mathtext.
"""

import html
import io
import math
import threading
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

COLOURS = "#0072b2", "#009e73", "#d55e00"  # a colour-blind-safe palette
EXTENDED_COLOURS = *COLOURS, "#cc79a7", "#e69f00", "#56b4e9", "#555555"
DPI = 100
SECOND_RUN_LINESTYLE = (0, (3, 2))  # dashed

_COLOUR_SATURATION_SCORE = -8.0  # the log confidence at which the colour map saturates
_render_lock = threading.RLock()  # matplotlib's settings and fonts are shared by all threads.


class Canvas(Figure):
    """A figure of `width` by `height` pixels, with a title."""

    def __init__(self, width: float, height: float, title: str) -> None:
        super().__init__(figsize=(width / DPI, height / DPI), dpi=DPI)
        # Each element has the (N, 2, 2) corners and the N texts of a group of tooltips.
        self._tooltips: list[tuple[np.ndarray, Iterable[str]]] = []
        title_position = 10 / width, 1 - 8 / height
        self.text(*title_position, **build_text_kwargs(title), va="top", fontsize=10, weight="bold")

    def add_legend(self, lines: Sequence[Any], labels: Sequence[str], num_columns: int) -> None:
        """Add a legend of `lines` and `labels` under the title."""
        anchor = 0, 1 - 22 / self.bbox.height
        style: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1}
        legend = self.legend(
            lines,
            [" "] * len(lines),
            loc="upper left",
            bbox_to_anchor=anchor,
            ncols=num_columns,
            **style,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            options = build_text_kwargs(label)
            text.set(text=options.pop("s"), **options)

    def add_tooltip(self, axes: Axes, corners: Sequence[Sequence[float]], text: str) -> None:
        """Add the tooltip `text` over the rectangle `corners`, in data coordinates of `axes`."""
        self._tooltips.append((np.sort(axes.transData.transform(corners), axis=0)[None], [text]))

    def add_x_axis_tooltips(self, axes: Axes, xs: np.ndarray, texts: Iterable[str]) -> None:
        """Add tooltips with the text of the nearest of `xs`, which must be ascending.

        Set the limits of `axes` first. `texts` is consumed only to render SVG or to pickle.
        """
        left, right = axes.get_xlim()
        edges = axes.transData.transform(
            np.c_[np.r_[left, xs[:-1] / 2 + xs[1:] / 2, right], np.zeros(len(xs) + 1)]
        )
        corners = np.empty((len(xs), 2, 2))
        corners[:, 0, 0], corners[:, 1, 0] = edges[:-1, 0], edges[1:, 0]
        corners[:, :, 1] = axes.bbox.intervaly
        self._tooltips.append((corners, texts))

    def _materialize_tooltips(self) -> list[tuple[np.ndarray, str]]:
        """Return the corners and text of each tooltip, caching lazy texts for later calls."""
        self._tooltips = [(corners, list(texts)) for corners, texts in self._tooltips]
        return [tooltip for group in self._tooltips for tooltip in zip(*group, strict=True)]

    def __getstate__(self) -> Any:
        self._materialize_tooltips()  # A generator cannot be pickled.
        return super().__getstate__()

    def render_pixels(self) -> np.ndarray:
        """Render the figure as a (height, width, 3) uint8 array."""
        canvas = FigureCanvasAgg(self)
        with _lock_and_suppress_font_warnings():
            canvas.draw()
        return np.asarray(canvas.buffer_rgba())[:, :, :3]

    def render_svg(self) -> str:
        """Render an inline SVG element. Text stays text, so browsers can display any script."""
        file = io.StringIO()
        # A fixed hash salt makes the output deterministic.
        style: Any = {"svg.fonttype": "none", "svg.hashsalt": "lfmmi", "savefig.bbox": None}
        with _lock_and_suppress_font_warnings(), matplotlib.rc_context(style):
            empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            self.savefig(file, format="svg", metadata=empty_metadata)
        tooltip_rects = []
        for corners, text in self._materialize_tooltips():  # SVG's y axis points down.
            (left, bottom), (right, top) = corners * 72 / DPI
            y = self.bbox.height * 72 / DPI - top
            geometry = (
                f'x="{left:.1f}" y="{y:.1f}" width="{right - left:.1f}" height="{top - bottom:.1f}"'
            )
            tooltip_rects.append(
                f'<rect {geometry} fill="transparent" data-tip="{html.escape(text)}"/>'
            )
        svg = file.getvalue()
        return svg[svg.index("<svg") : svg.rindex("</svg>")] + "".join(tooltip_rects) + "</svg>"

    def render_png(self) -> bytes:
        file = io.BytesIO()
        Image.fromarray(self.render_pixels()).save(file, "png", compress_level=3)
        return file.getvalue()

    _repr_png_ = render_png  # IPython's display hook


@contextmanager
def _lock_and_suppress_font_warnings() -> Iterator[None]:
    with _render_lock, warnings.catch_warnings():  # A missing font would warn once per character.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def compute_score_colour(score: float) -> str:
    """Return the colour of a word's log confidence: pale near 0, and red for low values."""
    return to_hex(
        matplotlib.colormaps["OrRd"](
            0.65 * math.sqrt(min(abs(score / _COLOUR_SATURATION_SCORE), 1))
        )
    )


def build_text_kwargs(text: str) -> dict[str, Any]:
    """Return matplotlib keyword arguments that draw `text` literally, in fonts that cover it."""
    text = "".join(
        c if c == "\n" or unicodedata.category(c) not in ("Cc", "Cs") else " " for c in text
    )
    fonts = (_find_font(c)[0] for c in text if not c.isascii())
    family = dict.fromkeys([*matplotlib.rcParams["font.family"], *filter(None, fonts)])
    return {"s": text, "fontfamily": list(family), "parse_math": False, "usetex": False}


def estimate_text_width(text: str, font_size: float) -> float:
    """Estimate the pixel width of one line of `text`, with `font_size` in points."""
    return sum(_find_font(c)[1] for c in text) * font_size * DPI / 72


@cache
def _find_font(character: str) -> tuple[str | None, float]:
    """Return the first installed font that has `character`, and the advance width in em."""
    default_path = font_manager.findfont(font_manager.FontProperties())
    regular_fonts = (
        x for x in font_manager.fontManager.ttflist if (x.weight, x.style) == (400, "normal")
    )
    sorted_fonts = sorted(regular_fonts, key=lambda font: ("Sans" not in font.name, font.name))
    for name, path in [(None, default_path), *((font.name, font.fname) for font in sorted_fonts)]:
        # matplotlib's font cache can be stale, and the Last Resort font has only placeholders.
        with _render_lock, suppress(OSError, RuntimeError):
            font = font_manager.get_font(path)
            if font.get_char_index(ord(character)) and not (name or "").startswith("Last Resort"):
                font.set_size(72, 72)
                return name, font.load_char(ord(character)).linearHoriAdvance / 65536 / 72
    return None, 1.0
