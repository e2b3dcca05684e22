import errno
import json
import re
from pathlib import Path

import numpy as np
import pytest

from keras_cycle import audit
from keras_cycle.diagnostics.report import page
from keras_cycle.diagnostics.report.gallery import plot_examples


def simulate(shape, case_count):
    members = np.random.default_rng(0).normal(size=(case_count, 6, *shape))
    return members[:, 0], 0.2 * members[:, 1:], members.mean(1)


def save_report(report, tmp_path):
    """Returns the page and the summary, saved in a directory that did not exist."""
    path = report.save(tmp_path / "new" / "directory")
    return path.read_text(encoding="utf-8"), json.loads(path.with_name("audit.json").read_text())


def test_page_is_self_contained_and_escapes_labels(tmp_path):
    label = '<script>alert("$\\frac{{ 7*7 }}$")</script> é'
    report = audit(
        *simulate((6, 5, 3), 20),
        title=label,
        units="$\\frac$ <b>",
        statistics={label: lambda images: images.std((1, 2, 3))},
        mask=np.eye(6, 5),
        encode=lambda measurements, targets: 0 * targets,
        generate=lambda measurements, latents: latents,
    )
    html, summary = save_report(report, tmp_path)
    assert "<script" not in html and "Values are in $\\frac$ &lt;b&gt;" in html
    assert html.count("&lt;script&gt;alert(&#34;$\\frac{{ 7*7 }}$") == 4
    links = re.findall(r'(?:src|href)="(.*?)"', html)
    assert [link[:14] for link in links] == ["data:image/png"] * 3
    assert html.index("<strong>fail") < html.index("<img")
    assert (summary["verdict"], summary["title"]) == ("fail", label)
    assert summary["scores"]["crps"]["value"] == report.scores["crps"].value
    assert summary["findings"][0]["sentence"] == str(report.findings[0])
    assert summary["latent"]["scores"]["encoded_kl"]["value"] is None


@pytest.mark.parametrize("shape", [(), (2,), (7,), (30, 2), (5, 5, 5, 1)], ids=str)
def test_single_case_of_any_shape_gives_a_page(tmp_path, monkeypatch, shape):
    if shape:  # The figures are still built; rasterising them is the same for every shape.
        monkeypatch.setattr(page, "_encode_data_url", repr)
    report = audit(*simulate(shape, 1))
    html, summary = save_report(report, tmp_path)
    assert "<strong>inconclusive" in html
    assert summary["scores"]["crps"]["standard_error"] is None
    assert len(str(report).splitlines()) <= 6


def test_gallery_draws_a_curve_for_each_channel_of_a_signal():
    targets, draws, measurements = simulate((2, 300), 1)
    figure = plot_examples(audit(targets, draws, measurements[..., ::4], axes="CX").examples)
    curves = [panel.lines[-1].get_ydata() for panel in figure.axes[1::3]]
    np.testing.assert_array_equal(curves, targets[0, :, 22:278])


def test_gallery_draws_the_three_central_slices_of_a_volume():
    targets, draws, measurements = simulate((4, 6, 8), 1)
    figure = plot_examples(audit(targets, draws, measurements[:, ::2], axes="ZYX").examples)
    expected_slices = targets[0, 2], targets[0, :, 3], targets[0, :, :, 4]
    for panel, expected in zip(figure.axes[1::10], expected_slices, strict=True):
        image = panel.images[0].get_array()
        assert image.shape == expected.shape
        assert np.corrcoef(image.ravel(), expected.ravel())[0, 1] > 0.99


def test_gallery_shows_wet_cases_with_color_bars_and_units():
    targets, draws, measurements = simulate((6, 6), 100)
    scales = np.where(np.arange(100) % 10 == 3, 50, 1e-6)[:, None, None]
    report = audit(scales * targets, scales[:, None] * draws, measurements)
    assert all(np.abs(example.members[0]).max() > 50 for example in report.examples)
    figure = plot_examples(report.examples, "mm")
    value_bar, error_bar = (figure.axes[index].child_axes[0] for index in (6, 9))
    assert figure.axes[6].get_title() == figure.axes[9].get_title() == "mm"
    assert value_bar.get_ylim()[1] == pytest.approx(report.examples[0].members[0].max(), rel=0.2)
    assert error_bar.get_ylim()[0] == 0


@pytest.mark.parametrize("name", ["report.html", "audit.json"])
def test_full_disk_keeps_the_earlier_report(tmp_path, monkeypatch, name):
    monkeypatch.setattr(page, "render_page", lambda fields: fields["title"])
    audit(*simulate((2,), 4), title="earlier").save(tmp_path)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def write_text(path, text, **options):
        path.write_bytes(text[:100].encode())
        if path.suffix == Path(name).suffix:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_text)
    with pytest.raises(OSError, match="No space left"):
        audit(*simulate((2,), 4), title="later").save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected
