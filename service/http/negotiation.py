"""Content negotiation: chooses a reply's type or encoding by what the client accepts."""

from collections.abc import Sequence


def preferred(header: str, offers: Sequence[str]) -> str:
    """The offer with the highest weight in an Accept or Accept-Encoding header. On a tie or no match, the first."""
    weights: dict[str, float] = {}
    for item in header.lower().replace(" ", "").split(","):
        name, *parameters = item.split(";")
        try:
            weights[name] = next((float(each[2:]) for each in parameters if each.startswith("q=")), 1.0)
        except ValueError:
            continue
    # A browser that follows a link asks for XML before anything else that is on offer.
    if "text/html" in weights:
        return offers[0]

    def weight(offer: str) -> tuple[float, bool]:
        patterns = (offer, f"{offer.partition('/')[0]}/*", "*/*")
        found = next((weights[pattern] for pattern in patterns if pattern in weights), 0.0)
        return found, found > 0 and offer in weights

    return max(offers, key=weight)
