"""The same findings while a run trains, once each."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from groupwise.diagnose.collector import Collector
from groupwise.diagnose.diagnosis import find
from groupwise.diagnose.findings import Finding
from groupwise.diagnose.names import Names
from groupwise.diagnose.readers.paths import add_evaluations
from groupwise.errors import first_line
from groupwise.runs.run import Run

log = logging.getLogger(__name__)

# A healthy run often looks flat, sparse or cut off at first.
_SETTLING_STEPS = 10
_CAUTION = 25  # because it looks so often
_GROWTH_BETWEEN_LOOKS = 1.01


class LiveDiagnosis:
    def __init__(self, run: Run) -> None:
        """What a resumed run's earlier steps show has been said already."""
        self._run, self._collector = run, Collector(Names()).extend(run.metrics)
        self._evaluations, self._said, self._looked_at = run.evals, set[tuple[str, str | None, str]](), 0.0
        flat_for = min(max(50, run.record["max_steps"] // 2), 500)
        self._first_step = {"no-learning": flat_for, "inconclusive": math.inf, "not-rl": math.inf}
        self._new_findings()

    def add_step(self, row: Mapping[str, Any]) -> None:
        self._collector.add(row)

    def add_evaluation(self, summary: Mapping[str, Any]) -> None:
        self._evaluations = [*self._evaluations, dict(summary)]

    def _new_findings(self) -> list[Finding]:
        history = self._collector.history(str(self._run.folder), "groupwise")
        history.run, history.trainer = self._run, "groupwise"
        add_evaluations(history, self._evaluations)
        try:
            found = find(history, _CAUTION)
        except Exception as error:  # a fault of ours here is no reason to end a run
            log.warning("Findings are no longer shown during this run: %s", first_line(error))
            found, self._looked_at = [], math.inf
        new = []
        for finding in found:
            key = finding.id, finding.metric if finding.id == "dead-reward" else None, finding.severity
            first = self._first_step.get(finding.id, 0 if finding.severity == "critical" else _SETTLING_STEPS)
            if key not in self._said and history.steps >= first:
                self._said.add(key)
                new.append(finding)
        return new

    def look(self, step: int) -> list[Finding]:
        """Log what is new, and return what of it is critical."""
        if step < self._looked_at * _GROWTH_BETWEEN_LOOKS:
            return []
        self._looked_at = step
        new = self._new_findings()
        for finding in new:
            level = logging.INFO if finding.severity == "info" else logging.WARNING
            name = finding.id + " (critical)" * (finding.severity == "critical")
            log.log(level, "%s: %s %s", name, finding.evidence, finding.advice)
        return [finding for finding in new if finding.severity == "critical"]
