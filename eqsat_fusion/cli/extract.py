"""`eqsat-fusion extract`: run an extractor on an e-graph in extraction-gym's JSON format."""

import argparse
import json

from eqsat_fusion.errors import Error
from eqsat_fusion.extract import EXTRACTORS, Infeasible, extract, read_gym
from eqsat_fusion.extract.extractors import OUT_OF_TIME


def register(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "choose the cheapest acyclic term of an e-graph in extraction-gym's JSON format"
    parser = subparsers.add_parser("extract", help=summary, description=summary)
    parser.add_argument("egraph", metavar="EGRAPH.json")
    parser.add_argument("--extractor", choices=EXTRACTORS, default="auto", help="default: auto")
    parser.add_argument(
        "--time-limit", type=float, default=10.0, metavar="S", help="seconds of search; default: 10"
    )
    parser.add_argument("--json", action="store_true", help="print one object, with the choices")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    problem = read_gym(arguments.egraph)
    try:
        result = extract(problem, arguments.extractor, arguments.time_limit)
    except Infeasible as error:
        raise Error(f"{arguments.egraph}: {error}") from None
    if arguments.json:
        report = {
            "cost": result.cost,
            "lower_bound": result.lower_bound,
            "gap": result.gap,
            "method": result.method,
            "seconds": result.seconds,
            "choices": {
                problem.class_name(eclass): problem.node_name(node)
                for eclass, node in result.choices.items()
            },
        }
        print(json.dumps(report))
        return 0
    print(f"cost     {result.cost:.10g}")
    if result.gap is None:
        print("gap      unknown: this extractor proves no bound")
    else:
        print(f"gap      {result.gap:.2%} (no choice costs less than {result.lower_bound:.10g})")
    print(f"chosen   {len(result.choices)} of {len(problem.nodes)} nodes")
    print(f"method   {result.method}")
    if OUT_OF_TIME in result.method:
        print("         raise --time-limit, and it may find a cheaper choice or a closer bound")
    print(f"seconds  {result.seconds:.2f}")
    return 0
