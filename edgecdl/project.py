"""A project, as users call it.

What needs torch is imported where it is used, so that a look at a project answers at once.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from edgecdl.data.arrivals import Arrivals
from edgecdl.model.evaluation import Evaluation
from edgecdl.model.spec import DEFAULT_BACKBONE, DEFAULT_IMAGE_SIZE
from edgecdl.rounds.history import Edit, Version
from edgecdl.rounds.naming import domain_name
from edgecdl.store import forgetting, revocations
from edgecdl.store.classes import ClassInfo, list_classes, merging, removal, renaming
from edgecdl.store.inputs import read_labelled, read_unlabelled
from edgecdl.store.layout import Store
from edgecdl_runtime.device.settings import camera_name
from edgecdl_runtime.errors import ExchangeError
from edgecdl_runtime.formats.card import Precision, Target
from edgecdl_runtime.system.files import PathLike

if TYPE_CHECKING:
    from edgecdl.store.exports import Export

_FIELD = "field"  # the domain of a device that is enrolled without one


class Project(Store):
    """An existing project folder; `Project.init` makes a new one."""

    @classmethod
    def init(
        cls,
        folder: PathLike,
        backbone: str = DEFAULT_BACKBONE,
        image_size: int = DEFAULT_IMAGE_SIZE,
        weights: PathLike | None = None,
        exchange: str | None = None,
        teacher: PathLike | None = None,
    ) -> "Project":
        """Make a project. It keeps the backbone's pretrained weights, but not the teacher's."""
        from edgecdl.store.creation import create_project

        file = Path(weights) if weights else None
        choice = os.fspath(teacher) if teacher else None
        create_project(Path(folder), backbone, image_size, file, exchange, choice)
        return cls(folder)

    def learn(
        self,
        data: PathLike,
        domain: str,
        *,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> Version:
        """Run a labelled round on class folders or a CSV file.

        Return the new current version, or raise `RefusedError` if the gate refuses it.
        """
        from edgecdl.rounds.request import Request
        from edgecdl.store.training import run_round

        request = Request.of(self.config, "learn", domain, method, epochs, device, seed)
        with self.writing():
            return run_round(self, request, read_labelled(self, Path(data), request.domain))

    def adapt(
        self,
        data: PathLike | Sequence[PathLike],
        domain: str,
        *,
        method: str | None = None,
        epochs: int | None = None,
        device: str | None = None,
        seed: int = 0,
    ) -> Version:
        """Run an unlabelled round on folders, images, videos or packs. It ends as `learn` does."""
        from edgecdl.rounds.request import Request
        from edgecdl.store.training import run_round

        request = Request.of(self.config, "adapt", domain, method, epochs, device, seed)
        with self.writing():
            self.existing()
            return run_round(self, request, read_unlabelled(self, _paths(data)))

    def evaluate(
        self, data: PathLike, *, version: int | None = None, device: str | None = None
    ) -> Evaluation:
        """Score a version, by default the current one, on class folders or a CSV file."""
        from edgecdl.store.scoring import evaluate

        return evaluate(self, Path(data), self.existing(version), device)

    def export(
        self,
        output: PathLike,
        *,
        precision: Precision = "fp32",
        target: Target | None = None,
        check_with: PathLike | None = None,
    ) -> "Export":
        """Write the current version as a signed `.edgecdl` bundle, as `.onnx` or as an `.engine`.

        It is first compared with the torch model, on held-out images and those under `check_with`.
        """
        from edgecdl.store.exports import export

        extra = Path(check_with) if check_with else None
        return export(self, Path(output), precision, target, extra)

    def log(self) -> list[Version]:
        return self.versions.records()

    def revert(self, version: int) -> Version:
        """Make an earlier or later version current. It deletes nothing, and ships nothing."""
        with self.managing():
            record = self.versions.whole(version)
            for key in record.contents.objects():  # only an undamaged one may become current
                self.versions.objects.get(key)
            self.versions.make_current(version)
        return record

    def classes(self) -> list[ClassInfo]:
        """List the current version's classes, and any others that the library has labels of."""
        return list_classes(self)

    def rename_class(self, old: str, new: str) -> Version:
        with self.writing():
            return self._edit(renaming(self, old, new))

    def merge_classes(self, names: Sequence[str], into: str) -> Version:
        """Make these classes one. `into` is one of them, another class or a new name."""
        with self.writing():
            return self._edit(merging(self, [names] if isinstance(names, str) else names, into))

    def remove_class(self, name: str) -> Version:
        """Its images stay in the library, unused, so that `revert` can bring the class back."""
        with self.writing():
            return self._edit(removal(self, name))

    def forget_images(self, files: PathLike | Sequence[PathLike]) -> forgetting.Forgotten:
        """Delete the pictures of these images, folders, videos or packs from the project."""
        with self.writing(), self.managing():
            return forgetting.forget_images(self, _paths(files))

    def forget_domain(self, name: str) -> forgetting.Forgotten:
        with self.writing(), self.managing():
            return forgetting.forget_domain(self, name)

    def forget_device(self, name: str) -> forgetting.Forgotten:
        with self.writing(), self.managing():
            return forgetting.forget_device(self, name)

    def enroll(self, name: str, output: PathLike, *, domain: str | None = None) -> None:
        """Admit a device, and write the secret file that `device init` takes."""
        location = self.exchange_location()
        with self.managing():
            self.devices.enroll(name, domain_name(domain or _FIELD), location, Path(output))

    def assign(self, name: str, domain: str, *, camera: str | None = None) -> None:
        """Put a device, or one camera of it, in a domain. Its waiting samples go with it."""
        with self.managing():
            self.devices.check(name)
            self.devices.assign(
                name, None if camera is None else camera_name(camera), domain_name(domain)
            )

    def revoke(self, name: str) -> int:
        """Shut a device out, and withdraw its waiting samples. Return how many those were."""
        with self.managing():
            self.devices.check(name)
            waiting = revocations.revoke(self, name)
            with suppress(ExchangeError):  # the next cycle does it
                revocations.share_revocations(self, self.exchange())
            return waiting

    def _edit(self, edit: Edit) -> Version:
        from edgecdl.rounds.request import Request
        from edgecdl.store.training import run_round

        return run_round(self, Request.to_edit(self.config, edit), Arrivals(self.pictures()))


def _paths(data: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data))
