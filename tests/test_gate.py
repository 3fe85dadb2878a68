import re
import shlex

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from edgecdl import RefusedError, methods
from edgecdl.config import Gate
from edgecdl.rounds import evidence, gate
from tests.support import SIZE, configure, load, picture, run, run_json, sets_of


def guard(lost, won=0, images=100, classes=1):
    """Evidence in which the first images were lost, and the last ones won."""
    places = np.arange(images)
    names = (places * classes // images).astype(str)
    best, now = (np.where(right, names, "x") for right in (places < images - won, places >= lost))
    return [gate.GuardEvidence("day", names, best, now)]


@pytest.mark.parametrize(("wins", "losses"), [(1, 0), (7, 0), (9, 3), (2, 11)])
def test_the_sign_test_matches_scipy(wins, losses):
    expected = binomtest(wins, wins + losses, alternative="greater").pvalue
    assert gate.sign_test(wins, losses) == pytest.approx(expected)


def test_a_loss_on_the_guard_set_counts_only_if_chance_cannot_explain_it():
    assert gate.judge_guard(guard(lost=0), 0.01) == []
    assert gate.judge_guard(guard(lost=6), 0.01) == []  # p = 1/64
    assert gate.judge_guard(guard(lost=7, won=4), 0.01) == []
    assert "93 of 100" in gate.judge_guard(guard(lost=7), 0.01)[0]  # p = 1/128


def test_a_large_loss_is_refused_though_the_guard_set_is_too_small_to_prove_it():
    assert gate.judge_guard(guard(lost=4, images=18), 0.005) == []
    assert "13 of 18" in gate.judge_guard(guard(lost=5, images=18), 0.005)[0]
    assert "0 of 6" in gate.judge_guard(guard(lost=6, images=60, classes=10), 0.005)[0]


def test_a_lost_class_is_caught_though_gains_elsewhere_hide_it():
    (reason,) = gate.judge_guard(guard(lost=10, won=10, classes=5), 0.01)
    assert "On 0 in day, 10 of 20" in reason


def test_a_model_that_gave_everything_one_class_sets_no_record_for_it():
    truth = np.repeat(["a", "b", "c"], 30)
    now = np.where(np.arange(90) < 10, "b", truth)
    assert gate.judge_guard([gate.GuardEvidence("fog", truth, np.full(90, "a"), now)], 0.01) == []


def test_a_stream_needs_labels_if_much_of_it_is_foreign_or_contested():
    assert gate.judge_labels(0.2, 0.2, Gate()) == []
    assert gate.judge_labels(0.3, 0.3, Gate())
    assert "50% of the images look like none" in gate.judge_labels(0.5, 0, Gate())[0]
    assert "classes of 50% of its images are in doubt" in gate.judge_labels(0, 0.5, Gate())[0]
    assert gate.judge_labels(0.9, 0.9, Gate(enabled=False)) == []
    assert gate.judge_labels(1, 0, Gate(max_doubt=1))


def test_a_candidate_may_not_move_away_from_the_pseudo_labels():
    assert gate.judge_changes(0, 0, Gate()) == gate.judge_changes(4, 9, Gate()) == []
    assert "changes 30 predictions" in gate.judge_changes(4, 30, Gate())[0]


def test_a_domain_is_compared_with_its_best_predictions_not_its_latest(project):
    state = load(project, 1)
    guards = sets_of(project).guards()
    evidence.note_best(state, guards, gated=True)
    (first,) = evidence.on_guard(state, guards)
    state.model.head.rows.data = state.model.head.rows.data.roll(1, 1)
    evidence.note_best(state, guards, gated=True)
    (found,) = evidence.on_guard(state, guards)
    assert found.best.tolist() == first.now.tolist() != found.now.tolist()

    evidence.note_best(state, guards, gated=False)
    evidence.note_best(state, guards, gated=True)
    assert evidence.on_guard(state, guards)[0].best.tolist() == found.now.tolist()


def test_a_harmful_candidate_is_refused_recorded_and_not_made_current(project, dusk, monkeypatch):
    def confuse(job):
        job.model.head.rows.data = job.model.head.rows.data.roll(1, 1)

    monkeypatch.setitem(methods.ADAPT, "confuse", confuse)
    where = ("--project", project.folder)
    result = run("adapt", dusk, "--domain", "dusk", "--method", "confuse", *where)
    assert result.exit_code == 3
    assert "version 1 stays current" in result.stdout
    assert re.search(r"On day, \d of \d\d guard images are right", result.stdout)
    first, refused = run_json("log", *where)
    assert (first["current"], refused["version"], refused["parent"]) == (True, None, 1)
    assert refused["reasons"][0] in result.stdout

    unguarded = configure(project, gate={"enabled": False})
    assert unguarded.adapt(dusk, "dusk", method="confuse").number == 2


@pytest.mark.parametrize("frame", [picture("rows", np.random.default_rng(0)), 0, 20])
def test_one_frame_repeated_is_refused_before_training(project, tmp_path, frame):
    random = np.random.default_rng(1)
    (tmp_path / "frozen").mkdir()
    for number in range(60):
        pixels = (frame + random.normal(0, 2, (SIZE, SIZE, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"frozen/{number}.png")
    with pytest.raises(RefusedError, match="too few different images: 1,") as caught:
        project.adapt(tmp_path / "frozen", "frozen")
    assert caught.value.refusal.round.images == 0


def test_a_stream_in_doubt_ends_in_the_command_that_asks_about_it(project, dusk, monkeypatch):
    configure(project, gate={"max_doubt": 0.0})
    where, domain = ("--project", project.folder), "Bob's yard; ls"
    result = run("adapt", dusk, "--domain", domain, *where)
    assert (result.exit_code, result.stdout.startswith(f"{domain} needs labels")) == (3, True)
    logged = run_json("log", *where)[-1]
    assert (logged["outcome"], logged["images"]) == ("needs labels", 0)
    assert logged["next"] in result.stdout
    monkeypatch.chdir(project.folder.parent)
    assert run_json(*shlex.split(logged["next"])[1:])["useful"] == 30


def test_a_lingering_scene_counts_once(project, dusk, tmp_path):
    random = np.random.default_rng(0)
    with Image.open(dusk / "rows/0.png") as image:
        copies = np.array(image) + random.integers(2, size=(100, *image.size, 3), dtype=np.uint8)
    for number, copy in enumerate(copies):
        Image.fromarray(copy).save(tmp_path / f"{number}.png")
    made = project.adapt([dusk, *tmp_path.glob("*.png")], "dusk", device="cpu").round
    assert (made.effect.images + made.effect.foreign, made.images + made.held_out) == (90, 190)
