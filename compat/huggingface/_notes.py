"""What was left alone, and why."""

import logging
from collections import defaultdict

log = logging.getLogger("compat.huggingface")


class Notes:
    def __init__(self) -> None:
        self.by_part: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, part: str, note: str, level: int = logging.INFO) -> None:
        if note not in self.by_part[part]:
            self.by_part[part].append(note)
            log.log(level, "compat: huggingface: %s: %s", part, note)

    def warn(self, part: str, note: str) -> None:
        self.add(part, note, logging.WARNING)
