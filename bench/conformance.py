"""Runs the onnx package's node conformance cases through the optimizer."""

import re

import onnx

from bench.common import parser, publish, table
from tests.onnx_io.conformance import cases, judge

_FORMS = {"as published": False, "all inputs but the first as constants": True}


def main() -> None:
    options = parser(__doc__).parse_args()
    chosen = [case for case in cases() if re.search("|".join(options.only or []), case.name)]
    rows, faults = [], 0
    for form, constants in _FORMS.items():
        verdicts = {case.name: judge(case, constants) for case in chosen}
        for name, verdict in verdicts.items():
            for fault in filter(None, (verdict.export_fault, verdict.run_fault)):
                faults += 1
                print(f"{name}, {form}: {'run: ' * (fault is verdict.run_fault)}{fault[:300]}")
        read = [verdict for verdict in verdicts.values() if not verdict.is_refused]
        judged = [verdict for verdict in read if verdict.has_oracle]
        in_table = [verdict for verdict in read if verdict.is_in_table]
        rows.append(
            [
                form,
                len(verdicts),
                len(verdicts) - len(read),
                f"{sum(v.has_oracle or not v.export_fault for v in read)} of {len(read)}",
                f"{sum(not v.export_fault for v in judged)} of {len(judged)}",
                f"{sum(not v.run_fault for v in in_table)} of {len(in_table)}",
            ]
        )
    header = ["cases", "count", "older than opset 7", "exported", "same result", "`run` is right"]
    text = f"""## ONNX conformance

Each node case of onnx {onnx.__version__} goes through `optimize`, `to_onnx` and `onnx.checker`.
The export must give the expected outputs wherever the input model does, under ONNX Runtime or
else the reference evaluator. `run` must give them wherever all the ops are in the op table.

{table(header, rows)}"""
    print(text) if options.only else publish("conformance", text)
    raise SystemExit(1 if faults else 0)


if __name__ == "__main__":
    main()
