"""Makes the docstrings fit for Markdown while the manual is built."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^>>>.*(?:\n.+)*", re.MULTILINE)
STAR = re.compile(r"(```.*?```|`.*?`)|\*", re.DOTALL)


class Markdown(griffe.Extension):
    """Puts each doctest in a code block, and keeps the star of w* from starting italics."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = STAR.sub(lambda match: match[1] or r"\*", text)
