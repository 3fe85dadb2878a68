from contextlib import suppress
from html.parser import HTMLParser

import numpy as np
import pytest

from edgecdl import RefusedError
from edgecdl.report.charts import class_map
from edgecdl_runtime.statistics.gmm import Gmm
from tests.support import configure, run_json, write_domain

HOSTILE = '"><script>alert(1)<script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_tells_the_history_keeps_names_as_text_and_images_out(project, dusk, tmp_path):
    twins = write_domain(tmp_path / "twins", seed=3)
    write_domain(tmp_path / "more", seed=4, classes=["rows"])
    (tmp_path / "more/rows").rename(twins / HOSTILE)  # so that some guard images are missed
    project = configure(project, gate={"enabled": False})
    project.learn(twins, HOSTILE, device="cpu", epochs=1)
    project.adapt(dusk, "dusk", device="cpu", epochs=1)
    with suppress(RefusedError):
        configure(project, gate={"enabled": True}).adapt(dusk / "rows/0.png", "dusk")
    run_json("report", "-o", tmp_path / "plain.html", "--project", project.folder)
    run_json("report", "-o", tmp_path / "full.html", "--images", "--project", project.folder)
    plain, full = Page(tmp_path / "plain.html"), Page(tmp_path / "full.html")
    for words in (HOSTILE, "too few different images", "unverified", "the gate was off", "camera"):
        assert words in plain.text
    assert f"{project.log()[-1].guard_accuracy['day']:.1%}" in plain.text
    assert (plain.tags.count("ellipse"), plain.links, "script" in full.tags) == (8, [], False)
    assert {link[:23] for link in full.links} == {"data:image/jpeg;base64,"}


def test_a_first_version_has_a_report_too(project, tmp_path):
    run_json("report", "-o", tmp_path / "page.html", "--project", project.folder)
    assert "The first model" in Page(tmp_path / "page.html").text


@pytest.mark.parametrize("count", [2, 5])
def test_a_ring_holds_most_of_its_class_and_none_of_another(count):
    random, labels = np.random.default_rng(0), np.arange(2000) % count
    points = np.eye(12)[labels] + random.normal(size=(2000, 12)) * random.uniform(0.05, 0.15, 12)
    drawn = class_map(
        Gmm.fit("m", points, labels, count), np.arange(count), points, lambda units: 8 * units
    )
    for label, ring in enumerate(drawn.ellipses):
        x, y = (np.array(drawn.points) - (ring.x, ring.y)).T
        turned = (x + 1j * y) * np.exp(-1j * np.radians(ring.degrees))
        inside = np.hypot(turned.real / ring.radii[0], turned.imag / ring.radii[1]) <= 1
        assert 0.8 < inside[labels == label].mean() < 0.99
        assert not inside[labels != label].any()
