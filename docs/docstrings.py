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

    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Shows the parameters of a constructor that comes from a private base class."""
        found = (owner.members.get("__init__") for owner in [cls, *cls.mro()])
        init = next((member for member in found if isinstance(member, griffe.Function)), None)
        if init and init.parent is not cls:
            cls.set_member("__init__", griffe.Function("__init__", parameters=init.parameters))
