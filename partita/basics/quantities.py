"""Formats sizes, times and counts for people to read."""


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(milliseconds: float) -> str:
    if 0 < abs(milliseconds) < 1e-4:
        return f"{milliseconds * 1e6:.4g} ns"
    return f"{milliseconds:,.0f} ms" if abs(milliseconds) >= 1000 else f"{milliseconds:.4g} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(part: float, whole: float) -> str:
    """Formats a share as a whole percentage. It gives "0%" only for none, and "100%" only for all."""
    share = round(part / whole, 9) if whole else 0
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"
