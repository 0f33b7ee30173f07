"""The search methods, by name."""

from core.entry_points import load_entry_points
from optimizer.methods.adv_icl.algorithm import AdvIclParams, check_logprobs, run_adv_icl
from optimizer.methods.auto.algorithm import AutoParams, run_auto
from optimizer.methods.base import Method
from optimizer.methods.gepa.algorithm import check_reflection_cases, run_gepa
from optimizer.methods.gepa.params import GepaParams
from optimizer.methods.piast.algorithm import run_piast
from optimizer.methods.piast.params import PiastParams

ENTRY_POINT_GROUP = "shotcaller.methods"

BUILT_IN_METHODS = {
    "auto": Method(run_auto, AutoParams, finalist_count=1),
    "piast": Method(run_piast, PiastParams),
    "adv-icl": Method(run_adv_icl, AdvIclParams, check_logprobs),
    "gepa": Method(run_gepa, GepaParams, check_reflection_cases, finalist_count=4),
}


def get_methods() -> dict[str, Method]:
    """Return the built-in methods and those of installed packages."""
    return BUILT_IN_METHODS | load_entry_points(ENTRY_POINT_GROUP)


def validate_method_name(name: str) -> str:
    if name not in get_methods():
        raise ValueError(f"must be one of: {', '.join(get_methods())}")
    return name
