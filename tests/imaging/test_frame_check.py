from flawline.imaging.frame_check import FrameFault


def test_frame_fault_record_omits_is_marginal():
    fault = FrameFault("blurred", "The frame is blurred.", is_marginal=True)
    assert fault.to_record() == {"reason_code": "blurred", "reason": "The frame is blurred."}
