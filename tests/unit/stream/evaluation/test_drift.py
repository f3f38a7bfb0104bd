import numpy as np
import pytest

from trailcast.stream.evaluation.drift import DriftDetector

SECONDS_PER_DAY = 86_400


def simulate_alarm_days(day_count, get_actual_rate, get_expected_rate, samples_per_day=800, restart_day=None):
    """Return the day of each alarm, given the actual and expected hit rates as functions of the day."""
    rng, detector, alarm_days = np.random.default_rng(0), DriftDetector(), []
    for sample_index in range(day_count * samples_per_day):
        day, previous_alarm_count = sample_index / samples_per_day, detector.alarm_count
        is_hit = rng.random() < get_actual_rate(day)
        detector.record_outcome(is_hit, get_expected_rate(day), round(day * SECONDS_PER_DAY))
        alarm_days += [day] * (detector.alarm_count - previous_alarm_count)
        if day == restart_day:
            detector = DriftDetector()
    return alarm_days


def get_seasonal_rate(day):
    return 0.6 + 0.15 * np.sin(2 * np.pi * day) - 0.2 * (day % 7 >= 5)


def test_seasonality_raises_no_alarm():
    assert simulate_alarm_days(60, get_seasonal_rate, get_seasonal_rate) == []


@pytest.mark.parametrize("samples_per_day", [400, 20_000])
@pytest.mark.parametrize("restart_day", [None, 2.5, 4.5])
def test_shift_raises_one_alarm_within_two_days(samples_per_day, restart_day):
    def get_actual_rate(day):
        return get_seasonal_rate(day) * (1 - 0.6 * (day >= 3) * 0.8 ** (day - 3))

    (alarm_day,) = simulate_alarm_days(8, get_actual_rate, get_seasonal_rate, samples_per_day, restart_day)
    assert 3 < alarm_day < 5


def test_second_shift_raises_alarm_and_one_hour_deficit_does_not():
    def get_actual_rate(day):
        return 0.4 if 2 <= day < 4 or 12 <= day < 14 or 9 <= day < 9.04 else 0.8

    alarm_days = simulate_alarm_days(16, get_actual_rate, lambda _: 0.8, samples_per_day=5000)
    assert [int(day) for day in alarm_days] == [2, 12]


def test_overconfident_untrained_model_raises_no_alarm():
    assert simulate_alarm_days(10, lambda day: min(0.1 * day, 0.7), lambda _: 0.7) == []


@pytest.mark.parametrize("samples_per_day", [400, 20_000])
def test_two_day_deficit_of_a_quarter_raises_one_alarm(samples_per_day):
    """A habit shift in a city of 100 users, who make about 400 visits a day, lowers Acc@10 from .87 to .66."""
    alarm_days = simulate_alarm_days(
        8, lambda day: 0.66 if 4 <= day < 6 else 0.87, lambda _: 0.88, samples_per_day=samples_per_day
    )
    assert len(alarm_days) == 1
    assert 4 < alarm_days[0] < 5.5


@pytest.mark.parametrize("samples_per_day", [30, 400, 5000])
def test_steady_city_with_slightly_overconfident_model_raises_no_alarm(samples_per_day):
    assert simulate_alarm_days(40_000 // samples_per_day, lambda _: 0.8, lambda _: 0.87, samples_per_day) == []
