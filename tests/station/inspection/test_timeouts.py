"""Freezes, silent cameras, stop flags and slow PLCs, on a fake clock with the shipped timeouts."""

import itertools

import pytest

from flawline import Frame, Idle
from tests.support.simulation import SimulatedStation
from tests.support.station import DEFECT_BOX, make_frame

TRIGGERED = "modbus.triggered = true"
BY_SPEED = 'line = { position = "speed", mm_per_pixel = 1, metres_per_second = 1 }'
BY_ENCODER = 'line = { position = "encoder", mm_per_pixel = 1, mm_per_count = 1 }'


def list_outcomes(station, kind=None):
    return [result.reason_code or result.verdict for result in station.results if kind in (None, result.kind)]


@pytest.mark.parametrize("seconds", [0.6, 2.5])
@pytest.mark.parametrize("wake_order", list(itertools.permutations(["capture", "modbus", "loop"])), ids="-".join)
def test_freeze_fails_the_part_in_view_whichever_thread_wakes_first(seconds, wake_order):
    station = SimulatedStation(TRIGGERED)
    plc = station.connect_client()
    plc.write_trigger(0, 0)
    plc.write_trigger(1, 1)
    station.run_tick(make_frame())
    station.clock.now += seconds
    threads = {
        "capture": lambda: station.queue.offer(Frame(make_frame())),
        "modbus": lambda: plc.write_trigger(1, 0),
        "loop": station.run_loop,
    }
    for name in wake_order:
        threads[name]()
    for _ in range(6):
        station.run_tick(make_frame())
    plc.write_trigger(2, 1)
    station.run_tick(make_frame())
    plc.write_trigger(2, 0)
    station.run_tick(make_frame())
    assert list_outcomes(station, "gap") == ["process_frozen"]
    assert list_outcomes(station, "part") == ["process_frozen", "PASS"]


def test_slow_inference_skips_frames_past_the_backlog_and_is_no_freeze():
    station = SimulatedStation()
    for _ in range(10):
        station.clock.now += 0.09
        station.queue.offer(Frame(make_frame()))
    station.shut_down()
    assert list_outcomes(station) == ["frame_skipped"] * 7 + ["PASS"] * 3


def test_frame_in_flight_past_the_deadline_is_a_fault():
    station = SimulatedStation()
    station.queue.offer(Frame(make_frame()))
    station.run_loop(1)
    assert not station.results
    for _ in range(21):
        station.clock.now += 0.1
        station.queue.offer(Idle())
    assert station.status.state == "FAULT"
    station.run_loop()
    assert list_outcomes(station) == ["verdict_timeout"]


@pytest.mark.parametrize(("toml", "registers"), [("", (107, 1)), (BY_ENCODER, (105, 0, 7))], ids=["flag", "encoder"])
def test_stop_holds_only_while_its_writer_polls(toml, registers):
    station = SimulatedStation(toml)
    plc = station.connect_client()
    scada = station.connect_client()
    plc.write_registers(*registers)
    for tick in range(50):
        plc.read_result()
        station.run_tick(make_frame(DEFECT_BOX) if tick > 10 else Idle())
    assert (station.status.state, station.results) == ("IDLE", [])
    for _ in range(30):
        scada.read_result()
        station.run_tick(make_frame(DEFECT_BOX))
    outcomes = list_outcomes(station)
    assert outcomes[0] == "plc_timeout"
    assert outcomes[1:] in (["REJECT"] * 11, ["REJECT"] * 12)  # the 2 s end on a tick


def test_stop_flag_can_be_renewed_by_a_reconnected_plc():
    station = SimulatedStation()
    station.connect_client().write_registers(107, 1)
    plc = station.connect_client()
    plc.write_registers(107, 1)
    for _ in range(50):
        plc.read_result()
        station.run_tick(make_frame())
    assert (station.status.state, station.results) == ("IDLE", [])


def test_dead_camera_times_out_on_a_line_that_stops_every_second():
    station = SimulatedStation()
    plc = station.connect_client()
    for tick in range(60):
        plc.write_registers(107, tick // 10 % 2)
        station.run_tick()
    assert list_outcomes(station) == ["frame_timeout"]


def test_position_by_speed_advances_while_the_camera_waits_for_its_trigger():
    station = SimulatedStation(BY_SPEED)
    plc = station.connect_client()
    for is_stopped in (0, 0, 0, 1, 0):
        plc.write_registers(107, is_stopped)
        for _ in range(4):
            station.run_tick(Idle())
        station.run_tick(make_frame())
    assert [result.span[0] for result in station.results] == pytest.approx([0, 0.5, 1, 1.5])


@pytest.mark.parametrize("has_scada", [False, True])
def test_slow_plc_gets_every_reject_and_an_alarm(has_scada):
    station = SimulatedStation()
    plc = station.connect_client()
    scada = station.connect_client()
    taken = []
    for tick in range(130):
        station.run_tick(
            *(
                make_frame(DEFECT_BOX) if tick % 5 == 0 and tick < 100 and not index else make_frame()
                for index in range(3)
            )
        )
        if has_scada:
            scada.read_result()
        taken.append(plc.take_result())
    reject_ids = [result.id for result in station.results if result.verdict == "REJECT"]
    assert len(reject_ids) == 20
    assert [result.id for result in taken if result.verdict == "REJECT"] == reject_ids
    assert taken[-1].missed > 100
    assert taken[-1].alarm_count == 1


def test_unbuffered_reject_is_read_before_the_passes_that_replaced_it():
    station = SimulatedStation("modbus.buffered = false")
    plc = station.connect_client()
    scada = station.connect_client()
    for frame in (make_frame(DEFECT_BOX), make_frame() // 8, make_frame(), make_frame()):
        station.run_tick(frame)
        scada.read_result()
    assert [(result.id, result.verdict) for result in (plc.read_result(), plc.read_result())] == [
        (1, "REJECT"),
        (4, "PASS"),
    ]


def test_stale_acknowledgement_does_not_remove_a_result_that_only_another_client_read():
    station = SimulatedStation()
    plc = station.connect_client()
    plc.read_result()
    station.run_tick()
    scada = station.connect_client()
    station.run_tick(make_frame(DEFECT_BOX))
    assert scada.read_result().id == 1
    plc.write_registers(100, 0, 1)
    assert plc.read_result().verdict == "REJECT"
    station.connect_client().write_registers(100, 0, 1)  # a PLC may write on a connection of its own
    assert plc.read_result().verdict is None
