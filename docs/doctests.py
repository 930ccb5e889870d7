"""For the API reference: sets a docstring's `>>>` example as code, where Markdown sees a quotation."""

import re
from typing import Any

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*", "```pycon\n\\g<0>\n```", obj.docstring.value
            )
