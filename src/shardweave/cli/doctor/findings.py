"""One line of the doctor's report."""

import enum
from typing import NamedTuple


class Status(enum.Enum):
    OK = "ok"
    WARNING = "warning"  # Training would be right, but slower than it could be.
    FAILED = "FAILED"


class Finding(NamedTuple):
    check: str
    status: Status
    text: str
    remedy: str = ""
    is_own: bool = False  # Whether other ranks may not know of it, so that this one must print it.

    def __str__(self) -> str:
        line = f"{self.status.value:8} {self.check:12} {self.text}"
        return f"{line}\n{'':21} Remedy: {self.remedy}" if self.remedy else line
