from tests.onnx_io.conformance import cases, judge


def test_a_sample_of_the_conformance_cases():
    sample = sorted(cases(), key=lambda case: case.name)[::23]
    verdicts = {case.name: judge(case, constants=at % 2) for at, case in enumerate(sample)}
    assert {name: v for name, v in verdicts.items() if v.export_fault or v.run_fault} == {}
    assert sum(verdict.has_oracle for verdict in verdicts.values()) > 0.9 * len(sample)
    assert sum(verdict.is_in_table for verdict in verdicts.values()) > 0.3 * len(sample)
