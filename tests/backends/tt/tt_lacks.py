"""The features that tt does not have. The suite must see it refuse each by name, and pass all other cases."""

from sampling_conformance.cases import all_cases

LACKING = {"min_tokens_yields", "draft_probs"}
_NEEDS = {case.name: case.needs for case in all_cases()}


def needs_what_tt_lacks(case_name):
    return not LACKING.isdisjoint(_NEEDS[case_name].features)


def needs_traces(case_name):
    return "capture" in _NEEDS[case_name].features
