import random
import shutil

import pytest

import tools.baselines  # noqa: F401 - registers them
from edgecdl import methods
from tests.support import CLASSES, configure


@pytest.mark.parametrize("method", methods.ADAPT)
def test_true_shuffled_and_no_class_folders_give_the_same_weights(project, dusk, tmp_path, method):
    files = sorted(dusk.rglob("*.png"))
    random.Random(0).shuffle(files)
    for number, file in enumerate(files):
        for folder in (tmp_path / "shuffled" / CLASSES[number % 3], tmp_path / "flat"):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / f"{number}.png")

    project = configure(project, memory={"replay_per_class": 5}, gate={"enabled": False})
    results = []
    for folder in (dusk, tmp_path / "shuffled", tmp_path / "flat"):
        source = project.revert(1).contents
        results.append(project.adapt(folder, "dusk", method=method, device="cpu").contents)
    assert results[0] == results[1] == results[2]
    assert results[0].backbone != source.backbone
