"""Which ops of a program a linear region may hold."""

from eqsat_fusion.egraph.functions.rounding import added_constants, centres
from eqsat_fusion.egraph.laws.descriptions import Application, application, linear_operands
from eqsat_fusion.egraph.laws.program import Program
from eqsat_fusion.egraph.store.guards import is_epsilon, is_offset
from eqsat_fusion.egraph.store.terms import ABSENT
from eqsat_fusion.ir.ops import Kind

MAX_OPERANDS = 32
MAX_FORMULA = 16  # ops on either side of a product, among which a shared tensor is looked for
WITHOUT_WEIGHTS = (Kind.VIEW, Kind.MOVE, Kind.GATHER, Kind.WINDOW, Kind.REDUCTION)
IN_A_FORMULA = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.VIEW)


def is_free(applied: Application) -> bool:
    """Whether it only regroups axes or repeats along them, as other users can do for themselves."""
    # By name: the one view that is a linear map of its own.
    return applied.kind is Kind.VIEW and applied.op != "Slice"


def linear_inputs(program: Program, term: int) -> list[int]:
    """The operands that the term is linear in. There are none if a guard keeps it as it is."""
    if (places := program.linear_places.get(term)) is None:
        places = _open_places(program, term)
        if term in program.users:  # any other may be undone, and its number used again
            program.linear_places[term] = places
    children = program.terms[term].children
    return [program.current(children[place]) for place in places]


def _open_places(program: Program, term: int) -> list[int]:
    terms, applied = program.terms, application(program.terms, term)
    if (
        applied is None
        or len(applied.operands) > MAX_OPERANDS
        or not (places := linear_operands(applied))
    ):
        return []
    variables = [x for x in program.operands(term) if terms[x].constant is None]
    if not variables and not is_free(applied):  # it was too large to fold
        return []
    if applied.kind is Kind.ELEMENTWISE and len(variables) == 2:
        # By name: of the linear element-wise ops, these two are sums.
        stays = _is_centring if applied.op in ("Add", "Sub") else _is_one_function
        if stays(program, *variables) or stays(program, *variables[::-1]):
            return []
        if _is_own_difference(program, term):
            return []
    if applied.kind is Kind.ELEMENTWISE and len(variables) == 1 and _ends_a_formula(program, term):
        return []
    added = added_constants(terms, terms[term])
    return [] if any(is_epsilon(each) or is_offset(each) for each in added) else sorted(places)


def _ends_a_formula(program: Program, term: int) -> bool:
    """A number times a function that is spelled out, such as GELU's ½, is a part of it."""
    terms, operands = program.terms, program.operands(term)
    (x,) = (each for each in operands if terms[each].constant is None)
    # By name: a description does not say that its body is a product.
    is_number = terms[term].op == "Mul" and any(terms[each].value for each in operands)
    factors = [each for each in program.operands(x) if terms[each].constant is None]
    is_product = terms[x].op == "Mul" and len(factors) == 2
    return is_number and is_product and _is_one_function(program, *factors)


def _is_centring(program: Program, x: int, statistic: int) -> bool:
    """A mean or a maximum must come off before anything else is done, or digits are lost."""
    terms = program.terms
    while terms[statistic].kind is Kind.VIEW:
        statistic = program.operands(statistic)[0]
    is_smaller = program.extent(terms.shape(statistic)) < program.extent(terms.shape(x))
    return is_smaller and centres(terms, statistic)


def _is_own_difference(program: Program, y: int) -> bool:
    """Whether it takes parts or pools of one tensor from each other, which removes their offset.

    Differences of many pairs are larger than that tensor, and are what law 3 is for.
    """
    terms = program.terms
    first, second = (_selected_from(program, x) for x in program.operands(y))
    # By name: a negation is the one element-wise op on such a path.
    negations = sum(terms[x].op == "Neg" for x in {*first} ^ {*second}) + (terms[y].op == "Sub")
    sizes = (program.extent(terms.shape(x)) for x in first if x in second)
    return negations % 2 == 1 and max(sizes, default=0) >= program.extent(terms.shape(y))


def _selected_from(program: Program, y: int) -> list[int]:
    terms, path = program.terms, [y]
    while len(path) < MAX_FORMULA and (terms[y].kind in WITHOUT_WEIGHTS or terms[y].op == "Neg"):
        if "epsilon" in terms[y].attrs:  # a norm, whose result has no offset
            break
        path.append(y := program.operands(y)[0])
    return path


def _is_one_function(program: Program, x: int, factor: int) -> bool:
    """Whether both come from one tensor, as in an activation or a norm that is spelled out.

    To divide by its own sum is the exception: the sum is a linear region too.
    """
    own, other = _formula(program, x), _formula(program, factor)
    sums = (y for y in own | other if program.terms[y].kind is Kind.REDUCTION)
    is_summed = any(
        linear_operands(applied) and program.operands(y)[0] in (x, factor)
        for y in sums
        if (applied := application(program.terms, y))
    )
    return not own.isdisjoint(other) and not is_summed


def _formula(program: Program, y: int) -> set[int]:
    terms, reached = program.terms, [y]
    for term in reached:
        if terms[term].kind in IN_A_FORMULA and len(reached) < MAX_FORMULA:
            operands = dict.fromkeys(program.operands(term))
            reached += [x for x in operands if terms[x].constant is None and x not in reached]
    return set(reached)


def has_only_linear_users(program: Program, term: int, depth: int = 4) -> bool:
    for user in dict.fromkeys(program.few_users(term)):
        if user == ABSENT or term not in linear_inputs(program, user):
            return False
        is_view = program.terms[user].kind is Kind.VIEW
        if is_view and not (depth and has_only_linear_users(program, user, depth - 1)):
            return False
    return True
