"""A quick, seeded part of `benchmarks/gradcheck_trials.py`."""

import pytest

import tinygrad_de as td
from tests.checking import trials


@pytest.fixture(scope="module")
def cases():
    return trials.cases_by_rule()


@pytest.mark.parametrize("number", range(len(trials.RULES)), ids=[f"{op}-{i}" for op, i in trials.RULES])
def test_an_error_planted_in_each_rule_is_located(number, cases):
    errors, rule = list(trials.ERRORS), trials.RULES[number]
    outcomes = (
        trials.try_planted(*rule, errors[(number + i) % len(errors)], case)
        for case in cases[rule]
        for i in range(len(errors))
    )
    assert next(outcome for outcome in outcomes if outcome != "harmless") == "located"


def test_a_wrong_rule_is_told_from_the_harmless_cut_beside_it():
    case = next(case for case in trials.DIFFERENTIABLE if case.name == "logsumexp")
    assert trials.try_planted(trials.PRIMITIVES["exp"], 0, "0.1% too large", case) == "located"


def test_a_gradient_lost_to_cancellation_is_not_blamed_on_a_rule():
    assert "cannot resolve" in str(trials.try_right(2651))


def test_a_cut_that_only_rounding_errors_meet_is_not_blamed():
    program, ones = trials.right_program(3039)[0], td.ones((3, 3), "float64")
    assert td.gradcheck(lambda t: program(ones, ones * t), 5611.51)


def test_right_programs_raise_no_false_alarm():
    results = [trials.try_right(seed) for seed in (*range(15), 59, 338, 737, 1892, 2219, 4269, 4919)]
    assert [str(result) for result in results if isinstance(result, td.GradcheckError)] == []
