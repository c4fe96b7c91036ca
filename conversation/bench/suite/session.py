"""What every part of a run shares."""

from collections.abc import Callable
from dataclasses import dataclass

from conversation.bench.suite.plan import Plan
from conversation.bench.suite.report import Report
from conversation.bench.suite.workload import Workload
from conversation.model.files import ModelFiles
from conversation.settings import Settings

DEFAULTS = "conversation, defaults"


@dataclass(frozen=True)
class Session:
    plan: Plan
    files: ModelFiles
    defaults: Settings  # the user's
    plain: Settings  # the same with care, recall and speculation off
    threads: int
    workload: Workload
    report: Report
    announce: Callable[[str], None]
