"""The report of `flawline check`."""

from tests.support.annotations import BOX, make_voc, write_files


def test_dataset_report_is_self_contained_and_escapes_names(run_cli, tmp_path):
    write_files(tmp_path, {"<b>.png": None, "<b>.xml": make_voc(BOX, BOX).replace("划痕", "&lt;script&gt;$x^")})
    assert run_cli("check", tmp_path, "--report", tmp_path / "check.html").exit_code == 0
    page = (tmp_path / "check.html").read_text()
    assert all(text in page for text in ("&lt;script&gt;", "&lt;b&gt;.png", "Boxes listed twice", "data:image/jpeg"))
    assert not any(text in page for text in ("<script>", "<b>.", "http"))


def test_dataset_report_shows_copies_with_conflicting_labels(run_cli, frames, tmp_path):
    labels = {"a.xml": make_voc(BOX, size=(0, 0)), "b.xml": make_voc(BOX, [1, 1, 9, 9], size=(0, 0))}
    write_files(tmp_path, labels | {"a.png": frames[0], "b.png": frames[0]})
    assert run_cli("check", tmp_path, "--report", tmp_path / "check.html").exit_code == 0
    pairs = (tmp_path / "check.html").read_text().split("In pairs:")[1].split("</div>")[0]
    assert pairs.count("<figure>") == 2
