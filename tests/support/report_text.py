"""What a report says, without its markup."""

import html
import re


def words_of(report):
    markup = re.sub(r"<(script|style)\b.*?</\1>", "", report, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())
