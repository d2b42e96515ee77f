"""All built-in rules."""

from partita.rewrites.rules import (
    activations,
    arithmetic,
    attention,
    functions,
    fusions,
    high_ranks,
    normalizations,
    packed_weights,
    padding,
    pools,
    recurrent,
    rotary,
    shapes,
)

BUILT_IN_RULES = tuple(
    rule
    for module in (
        functions,
        activations,
        arithmetic,
        normalizations,
        recurrent,
        shapes,
        high_ranks,
        pools,
        padding,
        fusions,
        rotary,
        attention,
        packed_weights,
    )
    for rule in module.RULES
)
"""If two rules give forms that cost the same, the earlier one is taken."""
