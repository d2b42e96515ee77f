"""Comparing what a release stored with what this one makes of it."""


def holds(whole, part):
    """Whether `whole` has all that `part` has. A later release may add fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def reasons(explanation):
    return [
        (node["name"], node["instance"], node["ms"], [(each["device"], each["cause"]) for each in node["reasons"]])
        for node in explanation["nodes"]
    ]
