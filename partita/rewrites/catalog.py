"""All built-in rules."""

from partita.rewrites.rules import (
    activations,
    arithmetic,
    convolutions,
    functions,
    fusions,
    normalizations,
    padding,
    pools,
    recurrent,
    shapes,
)

BUILT_IN_RULES = tuple(
    rule
    for module in (
        functions,
        activations,
        arithmetic,
        convolutions,
        normalizations,
        recurrent,
        shapes,
        pools,
        padding,
        fusions,
    )
    for rule in module.RULES
)
"""If two rules give forms that cost the same, the earlier one is taken."""
