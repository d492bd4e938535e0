"""The TensorBoard tab and the report of `lfmmi-eval`, in a real browser."""

import json
import random
import subprocess
import sys

import pytest
import pytorch_lightning as pl
from recipe_cases import evaluate_checkpoint, train_recipe
from torch.utils.tensorboard import SummaryWriter
from toy_model import ToyModel, create_loader, create_trainer, create_utterance, generate_corpus

from lfmmi_plugin import GraphCompiler, Lexicon, PrefixCurveCallback, RescoringCallback

pytest.importorskip("selenium")

from browser import DRIVER, Browser, serve_tensorboard

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DRIVER, reason="chromium and chromedriver are not on the path"),
]

MARKUP_WORD, MARKUP_UTTERANCE_ID = (
    "<img/src=x/onerror=alert(1)>",
    """</td><script>alert("'&amp;")</script>""",
)
ACTIVE_TABS_SELECTOR = "[role=tab]:not([aria-disabled=true])"
DEMO_RUN = "demo/tensorboard/version_0"


def create_long_sentence_loader():
    rng, items = random.Random(0), []
    for i in range(6):
        audio_words = rng.choices(["go", "no"], k=10 * (i + 1))
        words = [*audio_words[:4], MARKUP_WORD, *audio_words[5:]] if i == 5 else audio_words
        items.append(
            create_utterance(
                MARKUP_UTTERANCE_ID if i == 5 else f"utt{i}", " ".join(words), "".join(audio_words)
            )
        )
    return create_loader(items)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    log_directory = tmp_path_factory.mktemp("logs")
    size_overrides = (
        "prepare.train=100",
        "prepare.valid=12",
        "prepare.test=5",
        "trainer.max_epochs=3",
    )
    train_recipe(
        "recipe=demo",
        f"out={log_directory}/demo",
        *size_overrides,
        "lfmmi.callbacks.early_exit.error_budget=null",
    )
    lexicon = Lexicon({"go": [["G", "O"]], "no": [["N", "O"]], MARKUP_WORD: [["A", "A"]]})
    compiler = GraphCompiler.from_texts(["go no"], lexicon=lexicon)
    for name, initial_logit in ("<i>weak", 2.0), ("long", 8.0):
        logger = pl.loggers.TensorBoardLogger(log_directory, "", name)
        callbacks = PrefixCurveCallback(figure_interval=0), RescoringCallback()
        trainer = create_trainer(
            log_directory, *callbacks, logger=logger, max_epochs=12 if name == "long" else 2
        )
        trainer.fit(
            ToyModel(compiler, initial_logit),
            create_loader([create_utterance("a", "go")]),
            create_long_sentence_loader(),
        )
    return log_directory


@pytest.fixture(scope="module")
def browser():
    browser = Browser()
    yield browser
    browser.driver.quit()


@pytest.fixture(scope="module")
def address(logs):
    with serve_tensorboard(logs) as address:
        yield address


@pytest.fixture
def tab(browser, address):
    browser.driver.get("about:blank")
    browser.open_tab(address)
    return browser


def get_column_texts(browser, column_number):
    return browser.get_texts(f"tr[data-name] td:nth-child({column_number})")


def wait_for_text_prefix(browser, selector, prefix):
    return browser.wait_until(
        lambda: any(x.startswith(prefix) for x in browser.get_texts(selector))
    )


def test_demo_run_shows_figures_results_and_sortable_table(tab, logs):
    tab.select_option("run", DEMO_RUN)
    results = json.loads((logs / "demo/results.json").read_text())
    for title in "val/wer: ", "12 utterances at step", "Error against audio saved":
        wait_for_text_prefix(tab, ".figures text", title)
    assert tab.read_tooltip(".figures [data-tip]").startswith("step ")
    cells = tab.get_texts("#results td")
    assert cells[cells.index("test/wer") + 1] == f"{results['test/wer']:.2%}"

    scores = list(map(float, get_column_texts(tab, 2)))
    assert (len(scores), scores) == (12, sorted(scores))
    tab.click_element("#utterances th:nth-child(1)")
    tab.click_element("#utterances th:nth-child(1)")
    assert get_column_texts(tab, 1) == [f"valid-{i:04}" for i in range(11, -1, -1)]
    tab.select_option("set", "train")
    assert len(get_column_texts(tab, 1)) == 100


def test_markup_is_escaped_and_slider_covers_every_validation(tab):
    tab.select_option("run", "long")
    assert (get_column_texts(tab, 1)[0], get_column_texts(tab, 3)[0]) == (
        MARKUP_UTTERANCE_ID,
        MARKUP_WORD,
    )
    tab.click_element("tr[data-name]")
    wait_for_text_prefix(tab, "#detail text", MARKUP_WORD)
    assert sum(text in ("go", "no") for text in tab.get_texts("#detail text")) == 60
    assert tab.read_tooltip("#detail [data-tip^='<img']").startswith(f"{MARKUP_WORD}, ")
    assert "log on_track" in tab.read_tooltip("#detail [data-tip*='log on_track']")
    assert tab.get_texts("main img, main script, main i") == []

    latest_texts = tab.get_texts("#detail text")
    assert (tab.get_texts("output"), tab.find_element("input").get_attribute("max")) == (
        ["12"],
        "11",
    )
    tab.find_element("input").send_keys("\ue011")  # the Home key
    tab.wait_until(lambda: tab.get_texts("output") == ["1"])
    assert tab.get_texts("#detail text") != latest_texts


def test_second_run_is_overlaid(tab):
    tab.select_option("run", "long")
    tab.click_element("tr[data-name]")
    tab.find_element("#detail svg")
    assert tab.get_texts("#detail [style*=dasharray]") == []
    tab.select_option("second", "<i>weak")
    wait_for_text_prefix(tab, "#detail p", "Dashed: <i>weak at step 2")
    wait_for_text_prefix(tab, ".figures text", "<i>weak")
    assert tab.get_texts("#detail [style*=dasharray]")
    assert "second run: " in tab.read_tooltip("#detail [data-tip]")


def test_tab_works_with_python_data_loader(browser, logs):
    with serve_tensorboard(logs / "long", "--load_fast=false") as address:
        browser.open_tab(address)
        browser.click_element("tr[data-name]")
        wait_for_text_prefix(browser, "#detail text", MARKUP_WORD)


def test_tab_updates_during_training(browser, compiler, tmp_path):
    class BrowserCheckCallback(pl.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                browser.open_tab(address)
                browser.click_element("tr[data-name]")
            if trainer.current_epoch:  # The page polls for updates, and the row stays expanded.
                browser.wait_until(
                    lambda: browser.get_texts("output") == [str(trainer.global_step)]
                )

    with serve_tensorboard(tmp_path, "--reload_interval=1") as address:
        run = create_trainer(
            tmp_path, PrefixCurveCallback(figure_interval=0), BrowserCheckCallback(), max_epochs=3
        )
        run.fit(
            ToyModel(compiler), create_loader(generate_corpus(4)), create_loader(generate_corpus(4))
        )
        wait_for_text_prefix(browser, ".figures text", "val/word_posterior")
        wait_for_text_prefix(browser, ".figures p", "Add EarlyExitCallback")


def test_tab_is_inactive_without_plugin_records(browser, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", 1.0, 0)
    with serve_tensorboard(tmp_path) as address:
        browser.driver.get(address)
        browser.wait_until(lambda: "scalars" in "".join(browser.get_texts(ACTIVE_TABS_SELECTOR)))
        assert "LF-MMI" not in "".join(browser.get_texts(ACTIVE_TABS_SELECTOR))
        browser.driver.get(f"{address}data/plugin_entry.html?name=lfmmi")
        wait_for_text_prefix(browser, "main p", "No run here has logged curves")


def test_plugin_import_avoids_heavy_dependencies():
    code = "import sys, lfmmi_plugin.visualization.tensorboard_tab.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numba", "matplotlib"} & set(loaded)


def test_report_is_self_contained(browser, logs, tmp_path):
    evaluate_checkpoint(logs / "demo", tmp_path / "out", "doubts=5")
    report = (tmp_path / "out/report.html").rename(tmp_path / "alone.html")
    browser.driver.get(report.as_uri())
    wait_for_text_prefix(browser, ".figures text", "12 utterances")
    assert "wer" in browser.get_texts("#results td")
    rows = (tmp_path / "out/eval_doubts.tsv").read_text().splitlines()[1:]
    assert get_column_texts(browser, 1) == [row.split("\t")[0] for row in rows]
    assert set(rows) < set((logs / "demo/val_doubts.tsv").read_text().splitlines())
    browser.click_element("tr[data-name]")
    wait_for_text_prefix(browser, "#detail text", get_column_texts(browser, 1)[0])
    assert "confidence" in browser.read_tooltip("#detail [data-tip]")
    assert browser.driver.execute_script("return performance.getEntriesByType('resource')") == []
