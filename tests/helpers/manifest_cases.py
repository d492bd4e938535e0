"""Small manifests."""

import json


def create_cut_entry(name, start, text):
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    recording = {"id": "r", "sources": [source], "sampling_rate": 8000, "num_samples": 32000}
    supervision = {"id": name, "recording_id": "r", "start": 0.5, "duration": 1.25, "text": text}
    cut = {"id": f"cut-{name}", "start": start, "duration": 2, "channel": 0, "type": "MonoCut"}
    return cut | {"supervisions": [supervision], "recording": recording | {"duration": 4}}


CUTS = [create_cut_entry("u", 0, "go é"), create_cut_entry("v", 2, "你好")]


JSONL = "".join(json.dumps(cut, ensure_ascii=False) + "\n" for cut in CUTS)
