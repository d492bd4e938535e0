import re
from pathlib import Path

from toy_model import load_events


def test_readme_example_runs_unmodified_and_reaches_zero_wer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    readme, namespace = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8"), {}
    exec(re.search("```python\n(.*?)```", readme, re.DOTALL)[1], namespace)

    assert namespace["trainer"].callback_metrics["val/wer"] == 0
    tags = load_events(tmp_path / "lightning_logs/version_0").Tags()
    assert {"val/wer", "val/log_posterior"} <= set(tags["scalars"])
    assert {"val/curves/all", "val/wer_by_scale"} <= set(tags["images"])
