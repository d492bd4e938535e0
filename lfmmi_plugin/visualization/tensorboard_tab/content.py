"""The HTML of the tab for the selected runs."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from .. import curves, error_rate_plots, page
from ..canvas import Canvas
from ..records import Utterance
from .events import FRONTIER_TAG, LOW_CONFIDENCE_TAG, TRACKED_TAG
from .log_reader import LogEntry, LogReader

_NO_DATA_MESSAGE = (
    "No run here has logged curves yet. Add PrefixCurveCallback to the trainer, and validate."
)


class TabContent:
    """The tab's content for one request.

    `selection` may have the keys `run`, `second` (a run to overlay) and `set` (such as "val" or
    "train"). The defaults are the most recently written run, no overlay, and its validation set.
    """

    def __init__(self, log_reader: LogReader, selection: Mapping[str, str]) -> None:
        self._log_reader = log_reader
        runs_by_recency = sorted(
            log_reader.tag_times_by_run,
            key=lambda run: -max(log_reader.tag_times_by_run[run].values()),
        )
        self._run = _resolve_choice(selection.get("run"), runs_by_recency)
        self._second_run = _resolve_choice(
            selection.get("second"), ["", *(x for x in runs_by_recency if x != self._run)]
        )
        self._runs = list(filter(None, [self._run, self._second_run]))
        listing_tags = (
            tag
            for tag in log_reader.tag_times_by_run.get(self._run, ())
            if f"/{LOW_CONFIDENCE_TAG}" in tag
        )
        self._dataset_tags = {
            tag.replace(f"/{LOW_CONFIDENCE_TAG}", ""): tag for tag in _sort_tags(listing_tags)
        }
        self._dataset = _resolve_choice(selection.get("set"), list(self._dataset_tags))

    def compute_fingerprint(self) -> str:
        """Return a string that changes whenever the rendered page would change."""
        scalar_tags = (self._log_reader.list_scalar_tags(run) for run in self._runs)
        scalar_times = (
            time
            for tags in scalar_tags
            for tag, time in tags.items()
            if tag.startswith(("val", "test"))
        )
        record_times = [max(self._log_reader.tag_times_by_run[run].values()) for run in self._runs]
        return repr(
            (sorted(self._log_reader.tag_times_by_run), record_times, max(scalar_times, default=0))
        )

    def render_page(self) -> str:
        if not self._run:
            return page.render_paragraph(_NO_DATA_MESSAGE)
        runs = sorted(self._log_reader.tag_times_by_run)
        elements = [
            _render_dropdown("Run", "run", runs, self._run),
            _render_dropdown(
                "Dashed", "second", ["", *(x for x in runs if x != self._run)], self._second_run
            ),
            _render_dropdown("Set", "set", self._dataset_tags, self._dataset),
            page.render_figures(
                [self._plot_learning_curve(), self._plot_overview(), self._plot_frontier()]
            ),
        ]
        if any(
            (test_results := {run: self._read_test_results(run) for run in self._runs}).values()
        ):
            elements.append(page.render_results_table("Test results", test_results, is_open=False))
        listings = (
            self._log_reader.read_latest_record(self._run, self._get_tag(x))[1]
            for x in (LOW_CONFIDENCE_TAG, TRACKED_TAG)
        )
        utterances_by_name = {
            utterance.name: utterance
            for listing in listings
            if listing
            for utterance in listing.utterances
        }
        if utterances_by_name:
            elements.append(
                page.render_utterance_table(
                    sorted(utterances_by_name.values(), key=Utterance.get_sort_key)
                )
            )
        return "".join(elements)

    def render_utterance(self, name: str, step: int | None) -> dict[str, Any]:
        """Return the stored steps of utterance `name`, and its figure at the one nearest `step`.

        If `step` is None, use the last step.
        """
        if not (entries := self._find_utterance_entries(self._run, name)):
            return {
                "steps": [],
                "step": None,
                "html": page.render_paragraph("Its curves are no longer stored."),
            }
        step = _find_nearest_step(entries, step)
        second_utterance, caption = None, ""
        if self._second_run and (
            second_entries := self._find_utterance_entries(self._second_run, name)
        ):
            second_step = _find_nearest_step(second_entries, step)
            entry, index = second_entries[second_step]
            second_utterance = entry.read_record(index)
            caption = f"Dashed: {self._second_run} at step {second_step}."
        elif self._second_run:
            caption = f"{self._second_run} never had this utterance on its list."
        entry, index = entries[step]
        figure = curves.plot_utterance(entry.read_record(index), second_run=second_utterance)
        return {
            "steps": sorted(entries),
            "step": step,
            "html": page.render_paragraph(caption) + figure.render_svg(),
        }

    def _get_tag(self, tag_component: str) -> str:
        """Return the selected dataset's tag, with `tag_component` for `LOW_CONFIDENCE_TAG`."""
        return self._dataset_tags.get(self._dataset, "").replace(LOW_CONFIDENCE_TAG, tag_component)

    def _find_utterance_entries(self, run: str, name: str) -> dict[int, tuple[LogEntry, int]]:
        """Map each step that has the utterance `name` to its log entry and its record index."""
        return {
            step: (entry, index)
            for tag_component in (LOW_CONFIDENCE_TAG, TRACKED_TAG)
            for step, entry in self._log_reader.read_entries(
                run, self._get_tag(tag_component)
            ).items()
            for index, utterance in enumerate(entry.read_record(0).utterances, 1)
            if utterance.name == name
        }

    def _plot_learning_curve(self) -> Canvas | str:
        """Plot the error rate if it is logged, and otherwise the mean word posterior."""
        tags = _sort_tags(self._log_reader.list_scalar_tags(self._run))
        for name in "wer", "cer", "word_posterior":
            if matching_tags := [
                tag for tag in tags if name in tag.split("/") and "_exit" not in tag
            ]:
                tag = (
                    _resolve_choice(self._get_tag(name), matching_tags)
                    if self._dataset.startswith("val")
                    else matching_tags[0]
                )
                points = {
                    run: self._log_reader.read_scalars(run, [tag]).get(tag) for run in self._runs
                }
                return error_rate_plots.plot_learning_curve(
                    tag,
                    {
                        run_name: run_points
                        for run_name, run_points in points.items()
                        if run_points is not None
                    },
                )
        return "The error rate comes once RescoringCallback has validated."

    def _plot_overview(self) -> Canvas | str:
        # The training set has no overview, so fall back to the other datasets.
        for tag in (self._get_tag(LOW_CONFIDENCE_TAG), *self._dataset_tags.values()):
            step, listing = self._log_reader.read_latest_record(self._run, tag)
            if listing and listing.overview:
                _, second_listing = self._log_reader.read_latest_record(self._second_run, tag)
                return curves.plot_overview(
                    listing.overview, step, second_listing and second_listing.overview
                )
        return "The mean curves come once PrefixCurveCallback has validated a feasible utterance."

    def _plot_frontier(self) -> Canvas | str:
        tags = _sort_tags(
            tag for tag in self._log_reader.tag_times_by_run[self._run] if FRONTIER_TAG in tag
        )
        if not tags:
            return "Add EarlyExitCallback to see how early the model knows its answer."
        tag = _resolve_choice(self._get_tag(FRONTIER_TAG).replace("/", "_exit/", 1), tags)
        frontier, second_frontier = (
            self._log_reader.read_latest_record(run, tag)[1]
            for run in (self._run, self._second_run)
        )
        return error_rate_plots.plot_frontier(frontier, second_frontier)

    def _read_test_results(self, run: str) -> dict[str, float]:
        tags = [tag for tag in self._log_reader.list_scalar_tags(run) if tag.startswith("test")]
        return {
            tag: points[-1, 1] for tag, points in self._log_reader.read_scalars(run, tags).items()
        }


def _resolve_choice(requested: str | None, choices: list[str]) -> str:
    """Return `requested` if it is in `choices`, and otherwise the first choice."""
    return requested if requested is not None and requested in choices else next(iter(choices), "")


def _sort_tags(tags: Iterable[str]) -> list[str]:
    return sorted(tags, key=lambda tag: (not tag.startswith("val"), len(tag), tag))


def _find_nearest_step(steps: Iterable[int], requested: int | None) -> int:
    return max(steps) if requested is None else min(steps, key=lambda step: abs(step - requested))


def _render_dropdown(label: str, name: str, choices: Iterable[str], selected: str) -> str:
    options = (
        f'<option value="{escape(choice)}"{" selected" * (choice == selected)}>'
        f"{escape(choice or 'none')}</option>"
        for choice in choices
    )
    return f'<label>{label} <select name="{name}">{"".join(options)}</select></label>'
