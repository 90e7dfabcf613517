import pytest

from flawline.train.schedule import Phase, compute_learning_rate, count_frozen_stages
from flawline.train.settings import TrainSettings


def test_schedule_gives_expected_frozen_stages_and_learning_rates():
    unfreezing_settings = TrainSettings(freeze=4, unfreeze=True)
    step_settings = TrainSettings(schedule="steps", learning_rate=1)
    phase = Phase("", None, 12)
    fractions = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 1)
    counts = [count_frozen_stages(unfreezing_settings, phase, progress) for progress in fractions]
    assert counts == [4, 4, 3, 2, 1, 0, 0]
    assert count_frozen_stages(TrainSettings(freeze=2), phase, 0.9) == 2
    freezing_phase = Phase("", None, 12, freezes_first_stage=True)
    assert [count_frozen_stages(step_settings, freezing_phase, progress) for progress in (0.1, 0.9)] == [0, 1]
    rates = [compute_learning_rate(step_settings, phase, epoch / 12) for epoch in (0, 7.9, 8, 11)]
    assert rates == pytest.approx([0.05, 1, 0.1, 0.01])
