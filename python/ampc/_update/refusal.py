"""Ends a trace that would not do what the optimizer's `step` does."""

from ampc._errors import Error, user_line, without_place


class Untraceable(BaseException):
    """Its message continues "the step of this optimizer ...". It is no `Exception`, which the step might catch."""

    def __init__(self, reason: str, place: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.place = place or user_line()


def refusal_for(error: BaseException) -> Untraceable:
    """Whatever the error is, the optimizer's own step may do better, or will raise it again."""
    if isinstance(error, Untraceable):
        return error
    return Untraceable(f"could not be traced: {without_place(Error(str(error) or repr(error)))}")
