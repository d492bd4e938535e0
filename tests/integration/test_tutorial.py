"""The code blocks of docs/tutorial.md, run in order."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.slow
def test_tutorial_runs_and_fine_tuning_halves_wer(data, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "an4").symlink_to(data / "an4")  # Prefill the cache, so that nothing is downloaded.
    monkeypatch.setattr("lfmmi_plugin.recipes.an4.get_cache_directory", lambda: tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    text, namespace = PAGE.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(code, namespace)

    files = "before/eval.json", "tuned/results.json", "after/eval.json"
    before, tuned, after = (json.loads(Path(name).read_text()) for name in files)
    assert before["wer"] == pytest.approx(0.18, abs=0.02)
    assert tuned["val/wer"] < before["wer"] / 2
    assert tuned["val/greedy_wer"] < before["greedy_wer"]
    assert after["oracle_wer"] <= after["wer"] < before["wer"] / 2
    assert namespace["result"].log_posterior.exp() > 0.5
    printed = capsys.readouterr().out.splitlines()
    assert re.search("This prints `(.*?)`", text)[1] in printed
    assert printed.count(namespace["text"]) == 2  # by transformers' pipeline, and by the stream
    for name in "curves.png", "before/report.html", "before/eval_doubts.tsv":
        assert Path(name).stat().st_size > 0
