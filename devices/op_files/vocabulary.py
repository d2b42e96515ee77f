"""The words and signs with which vendors' tables name their columns, and say yes or no."""

import html
import re
import unicodedata

_LINK = re.compile(r"!?\[([^\[\]]{0,500})\]\([^()]{0,2000}\)")
_TAG = re.compile(r"</?(?:br|li|ul|ol|p|b|i|a|em|strong|code|span|div|font|center)\b[^<>]{0,500}>", re.IGNORECASE)
STRIKE = re.compile(r"~~|</?(?:del|s|strike)>", re.IGNORECASE)
_FOOTNOTE_MARK = re.compile(r"<sup>[^<>]{0,20}</sup>|\[\^?\d{1,3}\]|[*`†‡¹²³\ufe0f]")
_ENDS_IN_FOOTNOTE = re.compile(r"(?:</sup>|\[\^?\d{1,3}\]|[†‡¹²³]|^[^*]*\*+)$")
_SENTENCE_END = re.compile(r"<(?:br|/?li)\s*/?>|[.;](?:\s|$)|\n", re.IGNORECASE)

_FRAMEWORK = (
    "onnx|(?:py)?torch|aten|tensor ?flow(?: lite)?|tf ?lite|tf|litert|keras|caffe2?|darknet|mxnet|paddle(?:paddle)?"
)
_OPERATOR = "op|op_?type|op_?name|operator|operation|layer|kernel|node|算子"
_FRAMEWORKS = re.compile(rf"\b(?:{_FRAMEWORK})\b")
_OPERATORS = re.compile(rf"\b(?:{_OPERATOR})s?\b|^name$|算子")
_OPERATOR_HEADER = re.compile(
    rf"(?:(?:{_FRAMEWORK}|not|(?:un)?supported) )*(?:{_OPERATOR})s?(?: names?| types?| supported)?(?: \(.*\))?"
)
_STATUS_HEADER = re.compile(
    r"(?:\S+ ){0,2}(?:support(?:ed)?|status|implemented|available|accelerated|是否支持|unterstützt"
    r"|y(?:es)? ?/ ?no?|ja? ?/ ?n(?:ein)?)"
    r"(?: (?:on|by|in) .*| status|\?| ?\(.*\))?"
)
_REFUSAL_HEADER = re.compile(r"\b(?:fallback|falls? back|cpu[ -]only|deprecated)\b")
_OPSETS_HEADER = re.compile(r"\b(?:op ?sets?|supported versions?|versions? supported)\b")
_SOME_OPSETS = re.compile(r"[1-9]|\b(?:all|any|latest)\b")
_TYPES_HEADER = re.compile(r"\b(?:(?:data ?|d|supported |input |tensor )types?|precisions?|backend)\b")
_FEATURE_HEADER = re.compile(
    r"shape|dynamic|quanti[sz]|train|gradient|backward|broadcast|fus(?:ion|ed|ing)|folding|batch|sparse|in-?place"
    r"|layout|nhwc|nchw|\b(?:docs?|tests?|u?int\d+|(?:fp|bf|b?float)\d+)\b"
)
_REFUSAL_TITLE = re.compile(
    rf"\W*(?:planned|roadmap|missing|to ?do|coming soon|removed|cpu[ -](?:only|fallback))(?: (?:{_OPERATOR})s)?\W*"
)
_NOTES_HEADER = re.compile(r"note|remark|comment|description|detail|备注")
_LIMITS_HEADER = re.compile(r"restriction|constraint|limit|condition|caveat")
_LABEL_HEADER = re.compile(r"layer|name|link|category|domain")
_OPTIONAL_HEADER = re.compile(
    r"link|category|domain|alias|attribute|param|option|input|output|issue|example|why|reason"
)

_NEGATION = (
    r"(?:not|n't|no longer)[ _-](?:\w+ly |yet |be )?(?:support(?:ed)?|implemented|available|accelerated)"
    r"|un(?:supported|implemented|available)|no support|暂?不支持|[未非]対応|미지원|не поддерживается"
    r"|nicht (?:unterstützt|implementiert|verfügbar)|non (?:supporté|supportato|pris en charge)|n(?:o|ão) s[ou]portado"
)
_NEGATIONS = re.compile(_NEGATION)
# In other languages, with the TRUE and FALSE of their spreadsheets.
_OTHER_YES = "ja|j|wahr|unterstützt|oui|vrai|s[iíì]|sim|verdadero|verdadeiro|vero|waar|tak|prawda|ano|evet|да|истина"
_OTHER_NO = "nein|falsch|non$|faux|não|falso|nee|onwaar|ne[ij]?|nie|fałsz|hay[\u0131i]r|нет|ложь"
_YES = re.compile(
    rf"(?:y|yes|true|ok|full|(?:fully )?supported|implemented|available|pass(?:ed)?|{_OTHER_YES}"
    r"|是|支持|はい|対応|예|지원)\b|[✓✔✅☑√●🟢]|1$"
)
_NO = re.compile(rf"(?:n|no|false|none|fail(?:ed|s)?$|{_OTHER_NO}|否|いいえ|아니[오요])\b|[✗✘❌❎\u00d7✖⛔🚫🔴]|0$")
_CLAUSE_START = re.compile(r"[(\[,#]|\s[-\u2013\u2014]+\s|\b(?:status|note):")
_POINTS_AHEAD = re.compile(r"\b(?:following|these|below)\b|:$")
_EMOJI_CODES = {":white_check_mark:": "✓", ":heavy_check_mark:": "✓", ":x:": "✗"}
_UNCLEAR_MARK = re.compile(r"x|\[[x ]\]|:\w+:|<img\b.*|[^\w\s]{1,3}|maybe|unknown|untested|partial(?:ly)?|limited")
_BLANK = re.compile(r"[-\u2013\u2014/]*|n/?a|none")
_ON_THE_CPU = (
    r"(?:runs? |executed )?(?:only )?on (?:the )?cpu|cpu[ -](?:only|fallback)|(?<=\()cpu(?=\)$)"
    r"|(?:will )?falls? ?back(?: to (?:the )?cpu)?"
)
# What follows a negation that rules out only one form: "not supported for int64", "unsupported types: int64".
_ONE_FORM = (
    r"\s*:(?! use\b)| (?:for (?!now|this|the (?:moment|npu|chip|device))|with|when|where|if\b|unless"
    r"|except|along|across|above|beyond|(?:on|in) .*\b(?:ax[ie]s|dim|input|mode\b|training))"
    rf"|(?:(?<=unsupported)|(?<=support)) (?!(?:{_OPERATOR}|this|it|yet|now|currently|at|any ?more"
    r"|because|by|in|on|as)\b)\w"
    r"|(?<=支持)\w"
)
_REFUSAL = re.compile(
    rf"\W*(?:(?:this|the) (?:{_OPERATOR}) |it |we )?(?:is ?|are ?|does ?|do ?|\w+ly |still )*"
    rf"(?:(?>{_NEGATION}|{_ON_THE_CPU})(?!{_ONE_FORM})|planned|coming soon|will be supported"
    r"|(?:not yet|todo|tbd|wip|removed|disabled)\W*$)"
)


def plain(cell: str) -> str:
    """A cell's text without its Markdown, HTML and footnote marks."""
    text = _FOOTNOTE_MARK.sub("", _TAG.sub(" ", _LINK.sub(r"\1", cell)))
    return " ".join(html.unescape(text).replace("\\_", "_").split())


def sentences(cell: str) -> list[str]:
    """Splits a cell into statements. There are none if it holds only a placeholder, such as "-" or "n/a"."""
    return [part for part in _SENTENCE_END.split(cell) if not _BLANK.fullmatch(_folded(part))]


def footnote_of(cell: str) -> list[str]:
    """A placeholder note if the cell ends in a footnote mark, so that the footnote is reported as ignored."""
    return ["footnote"] if _ENDS_IN_FOOTNOTE.search(cell) else []


def frameworks_in(text: str) -> set[str]:
    return set(_FRAMEWORKS.findall(_folded(text)))


def is_operator_header(cell: str) -> bool:
    return bool(_OPERATOR_HEADER.fullmatch(_folded(cell)))


def mentions_operators(cell: str) -> bool:
    """A looser test than `is_operator_header`, for a cell of a row that is known or expected to be a header."""
    return len(words := _folded(cell)) <= 40 and bool(_OPERATORS.search(words))


def is_status_header(cell: str) -> bool:
    return bool(_STATUS_HEADER.fullmatch(_folded(cell))) or is_refusal_header(cell)


def is_refusal_header(header: str) -> bool:
    """Whether a yes in the column under this header means unsupported, as under "Falls back"."""
    words = _folded(header)
    return len(words) <= 30 and (announces_refusals(header) or bool(_REFUSAL_HEADER.search(words)))


def announces_refusals(text: str) -> bool:
    """Whether a heading is about what isn't supported, and about nothing that is."""
    rest, count = _NEGATIONS.subn("", _folded(text))
    return count > 0 and not re.search(
        r"\b(?:support|other(?! +(?:op|layer)\w*\W*$)|else|not listed|not in\b|unless|except|marked)", rest
    )


def is_title_of_refusals(title: str) -> bool:
    return announces_refusals(title) or bool(_REFUSAL_TITLE.fullmatch(_folded(title)))


def speaks_of_support(text: str) -> bool:
    return "support" in _folded(text) or is_title_of_refusals(text)


def is_opsets_or_types_header(cell: str) -> bool:
    """Whether the column lists the opsets or types that are supported, so that an empty cell may mean none."""
    is_listing = _OPSETS_HEADER.search(_folded(cell)) or _TYPES_HEADER.search(_folded(cell))
    return bool(is_listing) and not is_notes_header(cell) and not announces_refusals(cell)


def lists_something(header: str, cell: str) -> bool:
    """Whether a cell is more than a placeholder. Under opsets, it must name some."""
    if _OPSETS_HEADER.search(_folded(header)):
        return bool(_SOME_OPSETS.search(_folded(cell)) or yes_or_no(cell)) or cell.strip("\\") == "*"
    return bool(sentences(cell))


def is_feature_header(cell: str) -> bool:
    """Whether the column is about one feature of an operator, as "Shape inference supported" is."""
    return bool(_FEATURE_HEADER.search(_folded(cell)))


def is_optional_header(cell: str) -> bool:
    """Whether the column holds something that a supported operator may well lack, such as notes or attributes."""
    return is_notes_header(cell) or announces_refusals(cell) or bool(_OPTIONAL_HEADER.search(_folded(cell)))


def names_the_cpu(cell: str) -> bool:
    return _folded(cell) in ("cpu", "host")


def is_notes_header(cell: str) -> bool:
    return bool(_NOTES_HEADER.search(_folded(cell))) or is_limits_header(cell)


def is_limits_header(cell: str) -> bool:
    return bool(_LIMITS_HEADER.search(_folded(cell)))


def is_label_header(cell: str) -> bool:
    """Whether the column only names the operator in another way, and so holds no conditions."""
    return bool(_LABEL_HEADER.search(_folded(cell)))


def yes_or_no(cell: str) -> bool | None:
    """Whether a status cell starts with a yes or with a no. It is None for neither."""
    words = _folded(cell)
    if _NO.match(words) or _NEGATIONS.match(words) or _REFUSAL.match(words):
        return False
    # "Yes (CPU only)" is a no.
    return not _REFUSAL.match(words, yes.end()) if (yes := _YES.match(words)) else None


def is_mark(cell: str) -> bool:
    """Whether the cell is only a yes, a no or a word like "partial", which suggests a column of statuses."""
    words = _folded(cell)
    if words.isdigit() or _BLANK.fullmatch(words):
        return False
    return any(each.fullmatch(words) for each in (_YES, _NO, _UNCLEAR_MARK))


def refuses(operator: str, note: str) -> bool:
    """Whether a note rules out the operator itself, and not just one form of it."""
    subject = f"{operator.rpartition(':')[2].casefold()} "
    said = (_folded(sentence)[:300] for sentence in sentences(note))
    return any(_REFUSAL.match(each) or _REFUSAL.match(each.removeprefix(subject)) for each in said)


def ends_in_refusal(note: str) -> bool:
    """Whether a note ends in a clause like "(not supported)", which may or may not be about the whole operator.

    It is in "Rare (not supported)", and it isn't in "3D (not supported)".
    """
    clauses = (_CLAUSE_START.split(_folded(sentence)[-300:]) for sentence in sentences(note))
    return any(len(each) > 1 and _REFUSAL.match(each[-1]) for each in clauses)


def introduces_refusals(comment: str) -> bool:
    """Whether a comment on a line of its own may be the title of operators that aren't supported."""
    return refuses("", comment) or (announces_refusals(comment) and bool(_POINTS_AHEAD.search(_folded(comment))))


def _folded(cell: str) -> str:
    """A cell's plain text in lower case and in Unicode's NFKC form, for matching."""
    text = cell.strip()
    return unicodedata.normalize("NFKC", plain(_EMOJI_CODES.get(text, text))).casefold()
