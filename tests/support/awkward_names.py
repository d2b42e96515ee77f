"""Names that mean something to HTML, JavaScript, a template, DOT, Markdown or XML."""

AWKWARD_NAMES = [
    "</script><b>bold</b>",
    "\"'><img src=x onerror=alert(1)>",
    "back\\slash\\N\\",
    "&lt;&amp; {{7*7}} ${x} <!--<script>",
    "[a](b) *c* _d_ `e` | f ]]>",
    "节点 узел عقدة 🙂",
]


def awkward_case():
    """A JSON graph and its devices, with each of those names as a node, a tensor, an operator and a device."""
    nodes = [
        {"name": name, "op": name, "inputs": [before], "outputs": [name]}
        for before, name in zip(["x", *AWKWARD_NAMES], AWKWARD_NAMES, strict=False)
    ]
    devices = [{"name": name, "ops": [name]} for name in AWKWARD_NAMES]
    devices[-1]["ops"] = "*"
    return {"inputs": ["x"], "outputs": AWKWARD_NAMES[-1:], "nodes": nodes}, devices
