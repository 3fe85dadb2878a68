"""Take a method through the domains, in a real project, saving after each round."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from edgecdl import Project, RefusedError, methods
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import sole_writer, write_atomically
from tools.benchmark.results import Run, Stage
from tools.benchmark.setting import Setting, apply, configure
from tools.benchmark.suite import write_listing
from tools.common import log

NO_ADAPTATION = "none"
POOLED = {"joint": "finetune", "ridge": "ridge"}  # one round of that method, on all domains


@dataclass(frozen=True)
class Runner:
    """A label is a method's name, with any settings of its own: `duct:duct.transport=0`."""

    setting: Setting
    folder: Path
    device: str | None

    def check(self, label: str) -> None:
        known = dict.fromkeys([NO_ADAPTATION, *methods.ADAPT, *methods.LEARN, *POOLED])
        method, *changes = label.split(":")
        if method not in known:
            raise InputError(f"there is no method {method!r}; choose from {', '.join(known)}")
        apply(self.setting.config, changes)

    def run(self, label: str, seed: int) -> Run:
        """Finish a run, from wherever an earlier call got to."""
        domains, folder = self.setting.suite.domains, self._folder(label, seed)
        with sole_writer(folder):
            stages = self._saved(folder)
            if not stages and _method(label) not in (*methods.LEARN, *POOLED):
                stages = self.copy_source(folder, seed)
            while not stages or stages[-1].seen < len(domains):
                stages = self._advance(label, seed, folder, stages)
            shutil.rmtree(folder / "project", ignore_errors=True)
        return Run(method=label, seed=seed, stages=stages)

    def copy_source(self, folder: Path, seed: int) -> list[Stage]:
        """Every unlabelled method starts from the same source model, which is trained once."""
        source = self._folder("source", seed)
        with sole_writer(source):
            method = self.setting.config.learn.method
            stages = self._saved(source) or self._advance(method, seed, source, [])
        shutil.rmtree(folder / "project", ignore_errors=True)
        shutil.copytree(source / "project", folder / "project")
        return stages

    def _advance(self, label: str, seed: int, folder: Path, stages: list[Stage]) -> list[Stage]:
        suite, method = self.setting.suite, _method(label)
        project = self._open(folder / "project", label, stages)
        seen = len(suite.domains) if method in POOLED else len(stages) + 1
        entries = [
            entry for name in suite.domains[len(stages) : seen] for entry in suite.train(name)
        ]
        domain, refused, started = suite.domains[seen - 1], [], time.monotonic()
        try:
            if method in methods.ADAPT:
                paths = [entry.path for entry in entries]
                project.adapt(paths, domain, method=method, device=self.device, seed=seed)
            elif method != NO_ADAPTATION:
                listing = write_listing(entries, folder / "images.csv")
                method = POOLED.get(method, method)
                project.learn(listing, domain, method=method, device=self.device, seed=seed)
        except RefusedError as error:
            refused = error.refusal.reasons
        seconds, version = time.monotonic() - started, project.versions.current() or 0
        unchanged = stages and stages[-1].version == version
        accuracy = stages[-1].accuracy if unchanged else self.score(project, folder)
        stage = Stage(
            seen=seen, version=version, refused=refused, seconds=seconds, accuracy=accuracy
        )
        scores = " ".join(f"{share:.1%}" for share in accuracy)
        log.info(
            "%s, seed %d, %s: %s in %.0f s %s", label, seed, domain, scores, seconds, refused or ""
        )
        run = Run(method=label, seed=seed, stages=[*stages, stage])
        write_atomically(folder / "run.json", run.to_json())
        return run.stages

    def _open(self, folder: Path, label: str, stages: list[Stage]) -> Project:
        """Return the project as the last saved stage left it."""
        if stages:
            Project(folder).revert(stages[-1].version)
        else:
            shutil.rmtree(folder, ignore_errors=True)
            self.setting.new_project(folder)
        return configure(folder, apply(self.setting.config, label.split(":")[1:]))

    def score(self, project: Project, folder: Path) -> list[float]:
        suite = self.setting.suite
        listings = (
            write_listing(suite.scored(name), folder / "images.csv") for name in suite.domains
        )
        return [project.evaluate(listing, device=self.device).accuracy for listing in listings]

    def _saved(self, folder: Path) -> list[Stage]:
        path = folder / "run.json"
        return Run.read(path).stages if path.exists() else []

    def _folder(self, label: str, seed: int) -> Path:
        folder = self.folder / "runs" / f"{label}-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _method(label: str) -> str:
    return label.split(":")[0]
