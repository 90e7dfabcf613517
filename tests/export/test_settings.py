from flawline.export.settings import AccuracyTolerance, ExportSettings


def test_settings_keep_defaults_of_partial_tolerance():
    assert ExportSettings(fp32={"verdicts": 0.02}).fp32 == AccuracyTolerance(map=0.001, verdicts=0.02)
