"""What a plan's JSON chose, by name, so that plans of differently cut graphs can be compared."""

import json
import re
from collections import defaultdict
from itertools import pairwise


def choices_by_name(text):
    plan = json.loads(text)
    choices = plan["choices"]
    stages, levels = defaultdict(set), defaultdict(set)
    for stage, (first, end) in enumerate(pairwise(choices["cuts"])):
        for segment in range(first, end):
            if block := re.search(r"layers\.\d+", plan["segments"][segment]):
                stages[block[0]].add(stage)
                levels[block[0]].add(choices["levels"][segment])
    assert stages, f"No segment is named after a block: {plan['segments']}"
    return {
        "schedule": plan["schedule"],
        "stages": dict(stages),
        "levels": dict(levels),
        "kept": {name for index in choices["kept"] for name in plan["packs"][index]},
        "bucket_bytes": choices["bucket_bytes"],
        "window_bytes": choices["window_bytes"],
        "pace": choices["pace"],  # Measured times, which no new search would arrive at.
    }
