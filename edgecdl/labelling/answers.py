"""`label import`: a labelled round on the answers to a label export."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgecdl.data.arrivals import Arrivals, Origin
from edgecdl.data.listing import Classes
from edgecdl.labelling.comparison import check
from edgecdl.labelling.handoff import read_answers
from edgecdl.project import Project
from edgecdl.rounds.history import Version
from edgecdl.rounds.naming import Label
from edgecdl.rounds.request import Request
from edgecdl.store.training import run_round
from edgecdl_runtime.errors import InputError
from edgecdl_runtime.system.files import PathLike

_log = logging.getLogger(__name__)


def import_labels(project: Project, answers: PathLike, **options: Any) -> Version:
    """The random share joins the guard set. The rest are spread over their domain, and train.

    The library keeps every answer, even if the gate refuses the round. `options` are `learn`'s.
    """
    with project.writing():
        project.existing()
        given = read_answers(Path(answers))
        questions = project.library.questions(given[0].export)
        if given[-1].number >= len(questions.keys):
            raise InputError(f"{answers} has an image that was renamed; give it its old name")
        request = Request.of(project.config, "learn", questions.domain, **options)
        catalogue, origins = project.catalogue(), {}
        shown = project.versions.record(questions.version).contents.classes
        classes = Classes(project.class_names())
        for answer in given:
            item = catalogue.items.get(questions.keys[answer.number])
            if answer.label in shown:  # that class may have been edited since
                label = catalogue.naming.name(Label(answer.label, questions.version, True))
            else:
                label = classes.match(answer.label, str(answers))
            if item and item.has_pixels and label:
                origins[item.key] = Origin(label=label)
        if skipped := len(given) - len(origins):
            problem = f"{skipped} answers are of images or classes that the project no longer has"
            if not origins:
                raise InputError(f"all {problem}; give their folders to `edgecdl learn`")
            _log.warning("%s, and are left out", problem)
        labels = {key: origin.label for key, origin in origins.items()}
        request = replace(request, answers=True, check=check(questions, labels, catalogue.naming))
        return run_round(project, request, Arrivals(project.pictures(), origins))
