"""Checking a study's file before anything runs, and fitting it into the plan that its folder already has."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from groupwise.config.schema import Config
from groupwise.config.study import StudyFile
from groupwise.errors import UsageError
from groupwise.objective.objective import Objective
from groupwise.runs.changes import describe_changes, find_changes, serious
from groupwise.runs.files import next_numbered, to_json
from groupwise.study.plan import PLAN, StudyPlan
from groupwise.training.inputs import Inputs
from groupwise.training.request import Request

log = logging.getLogger(__name__)

Records = dict[str, dict[str, dict[str, Any]]]

_FIXED = ("kind", "config", "max_steps", "model_revision", "rewards", "surrogate", "hashes", "problems")


def _record(config: Config, baseline: Config) -> dict[str, Any]:
    request = Request.read("train", config)
    if not request.task.held_out:
        raise UsageError(
            "a study compares held-out scores, so task.holdout and eval.problems must be above 0."
        )
    Objective.of(config)
    try:
        record = Inputs.check(request).record()
    except UsageError as error:
        if config.model == baseline.model:
            raise
        log.warning("An arm's own model cannot be used, so its runs will fail: %s", error)
        return {"config": config.model_dump(mode="json")}
    stored: dict[str, Any] = json.loads(to_json({key: record[key] for key in _FIXED}))
    return stored


def check_arms(study: StudyFile) -> Records:
    records: Records = {dataset: {} for dataset in study.configs}
    for dataset, arms in study.configs.items():
        for arm, config in arms.items():
            try:
                record = records[dataset][arm] = _record(config, next(iter(arms.values())))
            except UsageError as error:
                raise UsageError(f'The arm "{arm}" on "{dataset}": {error}') from None
            baseline = next(iter(records[dataset].values()))
            if "hashes" in record and record["hashes"]["eval_data"] != baseline["hashes"]["eval_data"]:
                raise UsageError(
                    f"study.arms.{arm} changes the held-out problems, which all arms must share."
                )
    return records


def departures(planned: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The ways in which a record is not what was planned. Unlike a single run, a study's length is fixed."""
    if "hashes" not in planned or "hashes" not in now:
        return (
            [] if planned.keys() == now.keys() else ["  model.name: it can be loaded only before or only now"]
        )
    changes = {name: change for name, change in find_changes(planned, now).items() if name != "seed"}
    return describe_changes(changes, [*serious(changes), *({"train.steps", "train.epochs"} & changes.keys())])


def _has_only_failed(plan: StudyPlan, dataset: str, arm: str) -> bool:
    statuses = {plan.status(cell) for cell in plan.cells if (cell.dataset, cell.arm) == (dataset, arm)}
    return "failed" in statuses and statuses <= {"failed", "waiting"}


def _set_aside(plan: StudyPlan, dataset: str, arm: str) -> None:
    for cell in (cell for cell in plan.cells if (cell.dataset, cell.arm) == (dataset, arm)):
        plan.failures.pop(cell.name, None)
        if plan.run_folder(cell).exists():
            (plan.folder / "failed").mkdir(exist_ok=True)
            plan.run_folder(cell).replace(next_numbered(plan.folder / "failed", cell.name, ""))


def fit_plan(study: StudyFile, records: Records) -> StudyPlan:
    """Only an arm that has done nothing but fail may be mended or dropped, so that none is picked."""
    is_new = not (study.out / PLAN).exists()
    threads = max(1, torch.get_num_threads() // len(study.workers))
    plan = StudyPlan(study.out.absolute(), threads) if is_new else StudyPlan.read(study.out.absolute())
    mended = []
    for dataset, arms in plan.records.items():
        now = records.get(dataset, arms)
        if next(iter(now)) != next(iter(arms)):
            raise UsageError(
                f'The baseline of {study.out} is "{next(iter(arms))}", which must stay the first arm.'
            )
        for arm, planned in arms.items():
            lines = departures(planned, now.get(arm, planned))
            if (lines or arm not in now) and _has_only_failed(plan, dataset, arm):
                mended.append((dataset, arm))
            elif lines:
                head = f'The plan of {study.out} is fixed, but this has changed for "{arm}" on "{dataset}":'
                raise UsageError(
                    "\n".join([head, *lines, "Undo that, add it as a new arm, or choose another out."])
                )
    for dataset, arm in mended:
        _set_aside(plan, dataset, arm)
        if arm not in records[dataset]:
            del plan.records[dataset][arm]
    for dataset, arms in records.items():
        plan.records.setdefault(dataset, {}).update(arms)
    plan.seeds = list(dict.fromkeys([*plan.seeds, *study.seeds]))
    if twice := [
        name for name, count in Counter(cell.name.lower() for cell in plan.cells).items() if count > 1
    ]:
        raise UsageError(f'Two runs would share the folder "{twice[0]}". Rename an arm or a data set.')
    return plan
