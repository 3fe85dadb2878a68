"""Take a method through the domains, in a real project, saving after each round.

Each round runs in a copy of the project as the last one left it, since a library outlasts `revert`.
"""

import random
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edgecdl import Project, RefusedError, methods
from edgecdl.config import Config
from edgecdl.demo.answers import answer
from edgecdl.labelling import export_labels, import_labels
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import sole_writer, write_atomically
from tools.baselines import SETTINGS
from tools.benchmark.results import Run, Scores, Stage
from tools.benchmark.setting import Setting, apply, configure
from tools.benchmark.suite import write_listing
from tools.common import log

NO_ADAPTATION = "none"
POOLED = {"joint": "finetune", "ridge": "ridge"}  # one round of that method, on all domains
_FROM_SOURCE = ("finetune", "replay")  # labelled methods whose first round is the default's


@dataclass(frozen=True)
class Runner:
    """A label is a method's name, with any settings of its own: `duct:duct.transport=0`."""

    setting: Setting
    folder: Path
    device: str | None
    try_refused: bool = False  # run a refused round again with no gate, and score that too

    def check(self, label: str) -> None:
        known = dict.fromkeys([NO_ADAPTATION, *methods.ADAPT, *methods.LEARN, *POOLED])
        if (method := _method(label)) not in known:
            raise InputError(f"there is no method {method!r}; choose from {', '.join(known)}")
        self._config(label)

    def run(self, label: str, seed: int) -> Run:
        """Finish a run, from wherever an earlier call got to."""
        domains, line = self.setting.suite.domains, self._line(label, label, seed)
        own_start = _method(label) in (*methods.LEARN, *POOLED)
        with sole_writer(line.folder):
            if not own_start or label in (self.setting.config.learn.method, *_FROM_SOURCE):
                line.branch(self._source(seed))
            while (seen := line.seen()) < len(domains):
                new = domains[seen : len(domains) if _method(label) in POOLED else seen + 1]
                line.advance(seen + len(new), partial(self._round, _method(label), new, seed))
        return line.run()

    def run_with_answers(self, label: str, seed: int, count: int, chosen: bool = True) -> Run:
        """Go on from a finished run: for each new domain in turn, answer `count` questions.

        Unless they are `chosen`, they are about images drawn at random.
        """
        domains, finished = self.setting.suite.domains, self.run(label, seed)
        line = self._line(f"{label}, {count}{'' if chosen else ' random'} answers", label, seed)
        with sole_writer(line.folder):
            line.branch(self._line(label, label, seed))
            for domain in domains[1 + len(line.run().stages) - len(finished.stages) :]:
                line.advance(len(domains), partial(self._answer, domain, count, chosen, seed))
        return line.run()

    def copy_source(self, folder: Path, seed: int) -> Project:
        """Return a fresh copy of the source model's project, in `folder`."""
        shutil.rmtree(folder / "project", ignore_errors=True)
        return Project(shutil.copytree(self._source(seed).project(), folder / "project"))

    def score(self, project: Project) -> Scores:
        suite, listing = self.setting.suite, project.folder / "images.csv"
        found = [
            project.evaluate(write_listing(suite.scored(name), listing), device=self.device)
            for name in suite.domains
        ]
        guard = project.versions.record(project.existing()).round.guard
        return Scores(
            accuracy=[result.accuracy for result in found],
            balanced=[result.balanced_accuracy for result in found],
            calibration_error=[result.calibration_error for result in found],
            intervals=[
                (own.low, own.high) if own else None for own in map(guard.get, suite.domains)
            ],
        )

    def _source(self, seed: int) -> "_Line":
        """Every method that can starts from the same source model, which is trained once."""
        method = self.setting.config.learn.method
        line = self._line("source", method, seed)
        if not line.seen():
            with sole_writer(line.folder):
                line.advance(1, partial(self._round, method, self.setting.suite.domains[:1], seed))
        return line

    def _round(self, method: str, domains: list[str], seed: int, project: Project) -> None:
        entries = [entry for name in domains for entry in self.setting.suite.train(name)]
        if method in methods.ADAPT:
            paths = [entry.path for entry in entries]
            project.adapt(paths, domains[-1], method=method, device=self.device, seed=seed)
        elif method != NO_ADAPTATION:
            listing = write_listing(entries, project.folder / "images.csv")
            method = POOLED.get(method, method)
            project.learn(listing, domains[-1], method=method, device=self.device, seed=seed)

    def _answer(self, domain: str, count: int, chosen: bool, seed: int, project: Project) -> None:
        entries, folder = self.setting.suite.train(domain), project.folder / f"ask {domain}"
        paths, options = [entry.path for entry in entries], {"device": self.device, "seed": seed}
        if not chosen:
            paths = random.Random(seed).sample(paths, min(count, len(paths)))
        export_labels(project, folder, paths, domain=domain, count=count, random=0, **options)
        answer(folder, entries)
        import_labels(project, folder, **options)

    def _config(self, label: str) -> Config:
        method, *changes = label.split(":")
        return apply(self.setting.config, [*SETTINGS.get(POOLED.get(method, method), ()), *changes])

    def _line(self, title: str, label: str, seed: int) -> "_Line":
        folder = self.folder / "runs" / f"{title}-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        return _Line(self, folder, title, seed, self._config(label))


@dataclass(frozen=True)
class _Line:
    """One run's folder: its stages so far, and the project as the last of them left it."""

    runner: Runner
    folder: Path
    title: str
    seed: int
    config: Config

    def run(self) -> Run:
        path = self.folder / "run.json"
        return Run.read(path) if path.exists() else self._with([])

    def seen(self) -> int:
        return max((stage.seen for stage in self.run().stages), default=0)

    def project(self) -> Path:
        return self.folder / f"project-{len(self.run().stages)}"

    def branch(self, other: "_Line") -> None:
        """Start from where another has got to, unless this one has started."""
        if not self.seen():
            shutil.rmtree(start := self.folder / other.project().name, ignore_errors=True)
            shutil.copytree(other.project(), start)
            self._save(other.run().stages)

    def advance(self, seen: int, step: Callable[[Project], None]) -> None:
        """Add a stage."""
        stages, before = self.run().stages, self.project()
        project = self._copy(f"project-{len(stages) + 1}", self.config)
        refused, if_accepted, started = [], None, time.monotonic()
        try:
            step(project)
        except RefusedError as error:
            refused = error.refusal.reasons
        seconds, version = time.monotonic() - started, project.existing()
        if refused and self.runner.try_refused:
            ungated = self._copy("ungated", self.config.override(gate={"enabled": False}))
            step(ungated)
            if_accepted = self.runner.score(ungated)
            shutil.rmtree(ungated.folder)
        unchanged = stages and stages[-1].version == version
        scores = stages[-1] if unchanged else self.runner.score(project)
        stage = Stage(
            **scores.model_dump(include=set(Scores.model_fields)),
            seen=seen,
            version=version,
            refused=refused,
            if_accepted=if_accepted,
            seconds=seconds,
        )
        shares = " ".join(f"{share:.1%}" for share in stage.accuracy)
        log.info("%s, seed %d: %s in %.0f s %s", self.title, self.seed, shares, seconds, refused)
        self._save([*stages, stage])
        shutil.rmtree(before, ignore_errors=True)

    def _copy(self, name: str, config: Config) -> Project:
        shutil.rmtree(copy := self.folder / name, ignore_errors=True)
        if self.seen():
            shutil.copytree(self.project(), copy)
        else:
            self.runner.setting.new_project(copy)
        return configure(copy, config)

    def _save(self, stages: list[Stage]) -> None:
        write_atomically(self.folder / "run.json", self._with(stages).to_json())

    def _with(self, stages: list[Stage]) -> Run:
        return Run(method=self.title, seed=self.seed, stages=stages)


def _method(label: str) -> str:
    return label.split(":")[0]
