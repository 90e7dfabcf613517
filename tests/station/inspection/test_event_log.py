import re

from flawline import Frame, Gap
from tests.station.plc.test_modbus import connect_plc
from tests.support.station import (
    FakeCamera,
    inspect_frames,
    make_frame,
    run_station,
    wait_until,
)


def test_event_log_reports_missed_plc_results_during_the_run(capfd):
    with (
        run_station(camera := FakeCamera(), "modbus = { port = 0, hold_seconds = 0.01 }") as station,
        connect_plc(station) as plc,
    ):
        camera.push_items(Frame(make_frame()))
        wait_until(lambda: plc.read().missed)
        wait_until(lambda: "ALARM: The PLC misses results" in capfd.readouterr().err)


def test_fault_log_is_throttled_by_reason_code(capfd):
    inspect_frames(
        [Gap(f"lost {index}", reason_code=("frame_lost", "frame_damaged")[index % 2]) for index in range(50)]
    )
    assert re.findall("FAULT: (.*)", capfd.readouterr().err) == ["lost 0 [frame_lost]", "lost 1 [frame_damaged]"]
