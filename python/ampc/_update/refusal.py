"""Ends a trace that would not do what the optimizer's `step` does."""

from ampc._errors import user_line


class Untraceable(BaseException):
    """Its message continues "the step of this optimizer ...". It is no `Exception`, which the step might catch."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.place = place or user_line()
