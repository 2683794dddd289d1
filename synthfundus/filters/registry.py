"""The list of filters."""

from .anatomy import AgreementFilter, ConnectivityFilter, DensityFilter, DiscFilter
from .base import Filter, FilterContext
from .memorization import CopyFilter, MaskCopyFilter
from .quality import (
    DiscriminatorFilter,
    FeatureDistanceFilter,
    GradeFilter,
    ImageCriticFilter,
    MaskCriticFilter,
)

# In the order of evaluation. `generate` stops at a candidate's first failure, so the filters that
# reject most for their cost come first, and the copy searches, which rarely reject, come last.
FILTERS: list[type[Filter]] = [
    DensityFilter,
    ConnectivityFilter,
    DiscFilter,
    GradeFilter,
    DiscriminatorFilter,
    FeatureDistanceFilter,
    AgreementFilter,
    ImageCriticFilter,
    MaskCriticFilter,
    CopyFilter,
    MaskCopyFilter,
]


def get_filter_class(name: str) -> type[Filter]:
    """Return the registered filter called `name`."""
    return {filter_class.name: filter_class for filter_class in FILTERS}[name]


def is_copy_check(name: str) -> bool:
    """Return whether the filter called `name` is a copy check."""
    return get_filter_class(name).is_copy_check


def select_filter_classes(context: FilterContext) -> list[type[Filter]]:
    """Return the registered filters that are enabled and applicable in `context`."""
    return [
        filter_class
        for filter_class in FILTERS
        if (context.quality or filter_class.is_copy_check)
        and (context.recipe.pairs or not filter_class.requires_pair_model)
        and filter_class.get_rejection_rate(context.recipe) is not None
        and filter_class.is_applicable(context)
    ]
