"""Counts the results that did not reach a destination, and holds that destination's alarm."""

import threading

from flawline.station.inspection.status import StationStatus

ALARM_CLEAR_DELAY_SECONDS = 5.0  # without a further drop, after which the alarm can clear


class DropCounter:
    """Owns the entries for `name` in the drop counts and the alarms of `status`, and uses its clock."""

    def __init__(self, name: str, status: StationStatus) -> None:
        self._name = name
        self._status = status
        self._lock = threading.Lock()
        self._last_drop_time: float | None = None  # None while the alarm is off
        status.dropped_result_counts.setdefault(name, 0)  # Prometheus needs the zero to compute the first increase

    def add_count(self, count: int, key_suffix: str = "") -> None:
        """Add `count` dropped results under the name followed by `key_suffix`, without raising the alarm."""
        key = self._name + key_suffix
        counts = self._status.dropped_result_counts
        with self._lock:
            counts[key] = counts.get(key, 0) + count

    def record_drop(self, count: int, message: str, key_suffix: str = "") -> bool:
        """Call `add_count`, and raise the alarm with `message`. Return whether the alarm was off."""
        with self._lock:
            was_off = self._last_drop_time is None
            self._last_drop_time = self._status.clock()
            self._status.alarms[self._name] = message
        self.add_count(count, key_suffix)
        return was_off

    def clear_expired_alarm(self) -> None:
        """Clear the alarm if nothing was dropped for `ALARM_CLEAR_DELAY_SECONDS`."""
        if self._last_drop_time is None:  # the usual case, on the per-frame path, takes no lock
            return
        with self._lock:
            drop_time = self._last_drop_time
            if drop_time is not None and self._status.clock() - drop_time > ALARM_CLEAR_DELAY_SECONDS:
                self._last_drop_time = None
                self._status.alarms.pop(self._name, None)
